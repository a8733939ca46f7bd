"""Find the sums and products into which Grappler may move a later layer's constant.

It turns `(a * b) * constant` into `a * (b * constant)`. A marker that waited only for the inner
product would then leave all the work behind `a` to the later layer.
"""

from __future__ import annotations

from layerclock._frameworks.tensorflow.markers.analysis import Analysis, origin
from layerclock._frameworks.tensorflow.markers.dataflow import Node

_SUMS, _PRODUCTS = {"Add", "AddV2", "Sub"}, {"Mul", "Div", "RealDiv"}


def reassociated(analysis: Analysis) -> set[Node]:
    found: set[Node] = set()
    for kind in (_SUMS, _PRODUCTS):
        for outer in (node for node in analysis.working if node.op in kind):
            if not analysis.static.isdisjoint(_makers(outer)):
                found.update(n for n in _tree_below(outer, kind) if n.stack != outer.stack)
    return found


def _tree_below(outer: Node, kind: set[str]) -> set[Node]:
    tree: set[Node] = set()
    unvisited = _makers(outer)
    while unvisited:
        if (node := unvisited.pop()).op in kind and node not in tree:
            tree.add(node)
            unvisited += _makers(node)
    return tree


def _makers(node: Node) -> list[Node]:
    return [maker for value in node.inputs if (maker := origin(value).node)]
