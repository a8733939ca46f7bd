"""Remember where a thread was when it made each of its autograd nodes."""

from __future__ import annotations

from bisect import bisect_right
from typing import NamedTuple, TypeAlias

from layerclock._frameworks.torch.private_torch import next_node_number
from layerclock._frameworks.torch.spots import Spot

_MOST_MARKS = 2**17


class Mark(NamedTuple):
    spot: Spot
    call: int | None  # in the user's own loop, the tag of the model's call; 0 for a region
    device: int | None


_PlainMark: TypeAlias = tuple[Spot | None, int | None, int | None]  # far quicker to make


class Trail:
    """Nodes are numbered as they are made, so it is enough to note the number at each move."""

    def __init__(self) -> None:
        self._starts = [0]
        self._marks: list[_PlainMark] = [(None, None, None)]

    def add(self, spot: Spot | None, call: int | None, device: int | None) -> None:
        """`device` is also where the stay that ends here turned out to have worked."""
        number, mark = next_node_number(), (spot, call, device)
        if number == self._starts[-1]:  # the last stay made no node
            self._marks[-1] = mark
            return
        if (last := self._marks[-1])[2] != device:
            self._marks[-1] = (*last[:2], device)
        self._starts.append(number)
        self._marks.append(mark)
        if len(self._marks) > _MOST_MARKS:
            del self._starts[1 : _MOST_MARKS // 2], self._marks[1 : _MOST_MARKS // 2]

    def mark_of(self, number: int) -> Mark | None:
        spot, call, device = self._marks[bisect_right(self._starts, number) - 1]
        return None if spot is None else Mark(spot, call, device)
