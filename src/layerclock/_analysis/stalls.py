"""Find the steps that take far longer than their neighbours, and what held each up."""

from __future__ import annotations

import heapq
import statistics
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from layerclock._analysis.totals import Figure

_NEIGHBOURS = 15  # on each side, so that the start of a lasting shift is no stall
_LEAST_STEPS = 4
_LEAST_RATIO = 2
_LEAST_SECONDS = 2e-3
_LEAST_DEVIATIONS = 8  # of the neighbours' median absolute deviation
_KEPT = 100
_KEPT_FOR_PERIOD = 16


class Steps(NamedTuple):
    """A row for each step."""

    numbers: NDArray[np.int64]
    seconds: NDArray[np.float64]
    shared_by: NDArray[np.int64]  # the steps, untimed ones included, over which its gap is a mean

    def part(self, which: slice | NDArray[np.bool_]) -> Steps:
        return Steps._make([column[which].copy() for column in self])


class Found(NamedTuple):
    number: int
    excess: NDArray[np.float64]  # over its neighbours, by column
    shared_by: int


class StallFilter:
    """Holds steps back until their later neighbours have come."""

    def __init__(self) -> None:
        self._held = Steps(np.zeros(0, np.int64), np.zeros((0, 0)), np.zeros(0, np.int64))
        self._judged = 0  # the first of those held are there only as neighbours

    def feed(self, steps: Steps, is_last: bool) -> tuple[Steps, list[Found]]:
        """Return the steady steps and the stalls that can now be told apart."""
        more = steps.seconds.shape[1] - self._held.seconds.shape[1]
        held = self._held._replace(seconds=np.pad(self._held.seconds, ((0, 0), (0, more))))
        steps = Steps._make(map(np.concatenate, zip(held, steps, strict=True)))
        count, start = len(steps.numbers), self._judged
        stop = count if is_last else count - _NEIGHBOURS if count > 2 * _NEIGHBOURS else start
        kept = max(min(stop, count - 2 * _NEIGHBOURS - 1), 0)
        self._held, self._judged = steps.part(slice(kept, None)), stop - kept
        is_steady, found = np.zeros(count, np.bool_), []
        is_steady[start:stop] = True
        if count < _LEAST_STEPS or stop == start:
            return steps.part(is_steady), []

        totals, size = steps.seconds.sum(axis=1), min(2 * _NEIGHBOURS + 1, count)
        firsts = np.clip(np.arange(start, stop) - _NEIGHBOURS, 0, count - size)
        suspects = totals[start:stop] >= max(_LEAST_RATIO * totals.min(), _LEAST_SECONDS)
        indices, firsts = np.arange(start, stop)[suspects], firsts[suspects]
        windows = sliding_window_view(totals, size)[firsts]
        usual = np.median(windows, axis=1)
        deviation = np.median(np.abs(windows - usual[:, None]), axis=1)
        least = np.maximum((_LEAST_RATIO - 1) * usual, _LEAST_DEVIATIONS * deviation)
        is_stall = totals[indices] - usual >= np.maximum(least, _LEAST_SECONDS)
        for index, first in zip(indices[is_stall].tolist(), firsts[is_stall].tolist(), strict=True):
            typical = np.median(steps.seconds[first : first + size], axis=0)
            number, seconds, shared_by = (column[index] for column in steps)
            found.append(Found(int(number), seconds - typical, int(shared_by)))
            is_steady[index] = False
        return steps.part(is_steady), found


@dataclass
class Cause:
    count: int = 0
    seconds: float = 0.0
    latest: list[int] = field(default_factory=list)

    @property
    def period(self) -> int | None:
        distances = [later - earlier for earlier, later in pairwise(sorted(self.latest))]
        usual = statistics.mode(distances) if distances else 0
        return usual if distances.count(usual) >= max(2, 0.7 * len(distances)) else None


class Stalls:
    """The longest stalls one by one, and the total of each cause."""

    def __init__(self) -> None:
        self.longest: list[tuple[float, int, Figure]] = []  # a heap of seconds, step and cause
        self.causes: dict[Figure, Cause] = {}

    def add(self, number: int, figure: Figure, seconds: float) -> None:
        keep = heapq.heappush if len(self.longest) < _KEPT else heapq.heappushpop
        keep(self.longest, (seconds, number, figure))
        cause = self.causes.setdefault(figure, Cause())
        cause.count += 1
        cause.seconds += seconds
        cause.latest = [*cause.latest[1 - _KEPT_FOR_PERIOD :], number]
