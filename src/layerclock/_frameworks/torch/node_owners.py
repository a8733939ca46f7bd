"""Where the program was when it made an autograd node.

Each thread numbers the nodes that it makes, so its cursor notes only the number at each move. The
nodes of another thread, such as a replica of `DataParallel` or a second derivative on a GPU, carry
their owner themselves.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from layerclock._runtime.attribution import Attribution
from layerclock._runtime.positions import Position, Positions
from layerclock._runtime.session import Replica

_KEY = "layerclock"


class Frame(NamedTuple):
    """What stays the same while a cursor moves from one module to the next."""

    positions: Positions
    gpus: dict[Replica, int]  # those that do the work
    replica: Replica | None = None  # the one that records, if just one does

    def at(self, attribution: Attribution | None) -> Positions:
        if attribution is None or self.replica is None:
            return self.positions
        at = self.positions[self.replica]
        return self.positions | {at.replica: Position(at.replica, attribution, at.owner, at.step)}


NOWHERE, FORGOTTEN = Frame({}, {}), Frame({}, {})


class Labels:
    exist = False  # in any thread. Only a walk of the graph finds them, so that is put off.


def label(nodes: Iterable[Any], owner: Frame) -> None:
    Labels.exist = True
    for node in nodes:
        node.metadata[_KEY] = owner


def label_of(node: Any) -> Frame | None:
    """Asking gives a node a dict."""
    return node.metadata.get(_KEY) if Labels.exist else None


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
