"""Label the autograd nodes whose sequence numbers would mislead.

Each thread numbers its own nodes, so a number says who made a node only if the thread that called
the model made it. That is not so for a replica of `DataParallel`, a module that is handed to a
thread pool, or a second derivative on a GPU.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

from layerclock._frameworks.torch.trail import Mark

Labels: TypeAlias = dict[int, Mark | None]  # by the channel of the model

_KEY = "layerclock"
_any_labelled = False


def nodes_behind(
    starts: Iterable[Any], seen: set[Any], wanted: Callable[[Any], bool] = bool
) -> Iterator[Any]:
    """`starts` and all that they pass gradients to, up to nodes that are seen or not wanted."""
    unvisited = list(starts)
    while unvisited:
        if (node := unvisited.pop()) is not None and node not in seen and wanted(node):
            seen.add(node)
            yield node
            unvisited += [earlier for earlier, _ in node.next_functions]


def label(nodes: Iterable[Any], labels: Labels) -> None:
    global _any_labelled
    _any_labelled = True
    for node in nodes:
        node.metadata[_KEY] = labels


def labels_of(node: Any) -> Labels | None:
    """Asking gives the node a dict, so it is not asked before any node has a label."""
    return node.metadata.get(_KEY) if _any_labelled else None
