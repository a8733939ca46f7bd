"""Hold segments between markers under TensorFlow's own executor."""

from __future__ import annotations

import re
from collections.abc import Sequence

import tensorflow as tf

from layerclock._frameworks.tensorflow.markers.analysis import Analysis, origin
from layerclock._frameworks.tensorflow.markers.dataflow import Dataflow, Node, Value
from layerclock._frameworks.tensorflow.markers.edges import Edges
from layerclock._frameworks.tensorflow.markers.library import CALLERS
from layerclock._frameworks.tensorflow.markers.schedule import Segment

_NEVER_REWRITTEN = re.compile("^Assign|^ResourceApply|Backprop|Grad$")
_SUMS, _PRODUCTS = {"Add", "AddV2", "Sub"}, {"Mul", "Div", "RealDiv"}


class ControlEdges(Edges):
    """No tensor goes through a marker.

    Grappler neither fuses nor rearranges an op that has a control edge, which would change its
    speed and its rounding. So the edges go to identities beside it, except where Grappler leaves
    the op alone anyway: each identity makes Grappler slower.
    """

    def __init__(self, flow: Dataflow, analysis: Analysis) -> None:
        super().__init__(flow, analysis)
        self._reassociated = _reassociated(analysis)
        self._previous: list[Node] = []

    def _needs(self, node: Node) -> list[Value]:
        # A call, branch or loop is taken apart, and its parts run as their own inputs arrive.
        return [] if node.op in CALLERS else super()._needs(node)

    def _connect(self, segment: Segment, first: Sequence[Node], token: Value) -> Value:
        marker = self._marker(segment, token, (), [*segment.batch, *self._operands(segment.device)])
        self._previous = segment.nodes
        marker.proto.attr["_XlaCompile"].b = False  # a cluster would drop its control edges
        marker.after += [self._fence(value) for value in (*self._last_values, *segment.imports)]
        live = self._analysis.live_values
        marker.after += [
            n for n in self._last_nodes if n.op in CALLERS or live.isdisjoint(n.outputs)
        ]

        gates: dict[Value, Value] = {}
        for node in first:
            indices = [] if node.op in CALLERS else self._gateable_inputs(node)
            if not indices:
                node.after.append(marker)
                continue
            index = next((i for i in indices if node.inputs[i] in gates), indices[0])
            value = node.inputs[index]
            if value not in gates:
                gates[value] = self._gate(value, node, marker)
            node.inputs[index] = gates[value]
        return marker.outputs[0]

    def _operands(self, device: str) -> list[Value]:
        """Those of the last segment's sums and products that Grappler may reassociate.

        The marker reads them, since Grappler would first drop a control edge as redundant.
        """
        inner = [n for n in self._previous if n in self._reassociated]
        others = set(self._previous).difference(inner)
        operands = (origin(v) for n in inner if n.proto.device in ("", device) for v in n.inputs)
        return [value for value in operands if value.node in others and _is_float(value)]

    def _fence(self, value: Value) -> Node:
        """A node that ends when `value` is ready."""
        maker = _maker(value)
        return _maker(self._flow.identity(value)) if _needs_identity(maker) else maker

    def _gateable_inputs(self, node: Node) -> list[int]:
        return self._analysis.replaceable_inputs(node) if _needs_identity(node) else []

    def _gate(self, value: Value, reader: Node, marker: Node) -> Value:
        """`value`, once `marker` has run."""
        return self._flow.identity(value, [marker], reader.proto.device)


class GpuControlEdges(ControlEdges):
    """An identity must not move a tensor between the host and a GPU.

    Only floats are sure to lie in the memory of their op's device: an int32 or a string may be on
    the host. So only floats get identities, each tied to the op beside it.
    """

    def _fence(self, value: Value) -> Node:
        if not (_is_float(value) and _needs_identity(_maker(value))):
            return _maker(value)
        return _tie(super()._fence(value), _maker(value))

    def _gateable_inputs(self, node: Node) -> list[int]:
        return [index for index in super()._gateable_inputs(node) if _is_float(node.inputs[index])]

    def _gate(self, value: Value, reader: Node, marker: Node) -> Value:
        gate = _maker(super()._gate(value, reader, marker))
        gate.proto.device = reader.proto.device  # its input's would pull the reader there
        return _tie(gate, reader).outputs[0]


def _needs_identity(node: Node) -> bool:
    return not _NEVER_REWRITTEN.search(node.op)


def _maker(value: Value) -> Node:
    assert value.node is not None
    return value.node


def _is_float(value: Value) -> bool:
    return bool(tf.as_dtype(value.dtype).is_floating)


def _tie(identity: Node, neighbour: Node) -> Node:
    if neighbour.op not in CALLERS:  # which has no one device
        identity.proto.attr["_class"].list.s.append(f"loc:@{neighbour.proto.name}".encode())
    return identity


def _reassociated(analysis: Analysis) -> set[Node]:
    """Grappler turns `(a * b) * constant` into `a * (b * constant)`, even across layers.

    A marker that waited only for the inner product would leave the work for `a` to the next.
    """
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
