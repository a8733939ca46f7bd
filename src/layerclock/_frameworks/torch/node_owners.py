"""Remember where the program was when it made each autograd node.

Each thread numbers the nodes that it makes, so it is enough to note the number at each move. The
nodes of another thread, such as a replica of `DataParallel` or a second derivative on a GPU, carry
their owner themselves.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

from layerclock._frameworks.torch.private_torch import next_node_number, number_of
from layerclock._runtime.positions import Positions
from layerclock._runtime.session import Replica

Owner: TypeAlias = tuple[Positions, dict[Replica, int]]  # and the GPUs that did the work

# No graph says when it is freed. So once there are many owners the oldest are forgotten: after a
# backward pass, and at the limit during a forward pass too.
_MANY_OWNERS, _MOST_OWNERS = 2**17, 2**20
FORGOTTEN: Owner = {}, {}
_ACCUMULATES = 2**64 - 1  # the number of a node that adds to a weight's gradient
_KEY = "layerclock"


class NodeOwners:
    """Those of one thread."""

    any_labelled = False  # in any thread. Asking a node gives it a dict, so that is put off.

    def __init__(self) -> None:
        self._starts = [0]
        self._owners: list[Owner] = [({}, {})]

    def add(self, positions: Positions, gpus: dict[Replica, int]) -> None:
        """`gpus` are also where the work since the last move has turned out to run."""
        number, owners = next_node_number(), self._owners
        if number == self._starts[-1]:  # no node was made since then
            owners[-1] = positions, gpus
            return
        if gpus and owners[-1][1] is not gpus:
            owners[-1] = owners[-1][0], gpus
        self._starts += [number]  # Ctrl-C could strike after a call of `append`, between the two
        owners += [(positions, gpus)]
        if len(owners) > _MOST_OWNERS:
            self.forget_oldest_if_many()

    def forget_oldest_if_many(self) -> None:
        if (count := len(self._owners)) > _MANY_OWNERS:
            del self._starts[1 : count // 2], self._owners[1 : count // 2]
            self._owners[0] = FORGOTTEN

    def owner_of(self, node: Any) -> Owner | None:
        """None for a node that adds to a weight's gradient, which goes with the node before it."""
        if (number := number_of(node)) == _ACCUMULATES:
            return None
        label: Owner | None = node.metadata.get(_KEY) if NodeOwners.any_labelled else None
        return label or self._owners[bisect_right(self._starts, number) - 1]


def label(nodes: Iterable[Any], owner: Owner) -> None:
    NodeOwners.any_labelled = True
    for node in nodes:
        node.metadata[_KEY] = owner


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
