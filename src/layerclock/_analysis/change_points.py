"""Find where a noisy series moves to another level and stays there."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache, partial
from itertools import pairwise
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Series: TypeAlias = NDArray[np.float64]

_SPLITS = 3  # levels of halving, so at most seven changes
_LEAST_ERRORS = 6
# A slow drift has no level, so the test by standard errors misses it, however far it goes.
_PLAIN_CHANGE, _PLAIN_DEVIATIONS = 0.3, 3


class ChangePoint(NamedTuple):
    """The series has one level from `start` to `at`, and another from there to `stop`."""

    start: int
    at: int
    stop: int

    def levels(self, series: Series) -> tuple[float, float]:
        before, after = series[self.start : self.at], series[self.at : self.stop]
        return _median(before), _median(after)

    def size(self, series: Series) -> float:
        before, after = self.levels(series)
        return after - before

    def between(self, others: Sequence[ChangePoint]) -> ChangePoint:
        """With levels that end at the nearest other changes, and so hold no mix of two."""
        start = max([self.start, *(each.at for each in others if each.at < self.at)])
        stop = min([self.stop, *(each.at for each in others if each.at > self.at)])
        return ChangePoint(start, self.at, stop)


def _median(series: Series) -> float:
    """On so few points, `np.median` takes ten times as long."""
    ordered = np.sort(series)
    return float(ordered.item(len(series) // 2) + ordered.item((len(series) - 1) // 2)) / 2


def change_points(logs: Series, shortest: int, least: float) -> list[ChangePoint]:
    """Cut too often, and then take back the weakest cut until all that remain are sure.

    `logs` are logarithms. A level lasts `shortest` points, and is `least` away from the last.
    """
    padded = np.concatenate([logs[2:0:-1], logs, logs[-2:-4:-1]])
    smooth = np.sort([padded[i : i + len(logs)] for i in range(5)], axis=0)[2]  # a running median
    best_cut = cache(partial(_best_cut, smooth, shortest))
    strength = cache(partial(_strength, logs, smooth, least))
    edges = [0, len(logs)]
    for _ in range(_SPLITS):
        spans = [span for span in pairwise(edges) if span[1] - span[0] >= 2 * shortest]
        edges = sorted([*edges, *(best_cut(*span) for span in spans)])
    while len(edges) > 2:
        strengths = [strength(ChangePoint(*edges[i : i + 3])) for i in range(len(edges) - 2)]
        if min(strengths) >= 1:
            break
        del edges[1 + strengths.index(min(strengths))]
        for i in range(1, len(edges) - 1):
            edges[i] = best_cut(edges[i - 1], edges[i + 1])
    return [ChangePoint(*edges[i : i + 3]) for i in range(len(edges) - 2)]


def _best_cut(series: Series, shortest: int, start: int, stop: int) -> int:
    """The one that leaves the least squared error."""
    part, count = series[start:stop], stop - start
    left = np.arange(shortest, count - shortest + 1)
    gains = np.cumsum(part - part.mean())[left - 1] ** 2 / (left * (count - left))
    return start + int(left[gains.argmax()])


def _strength(logs: Series, smooth: Series, least: float, point: ChangePoint) -> float:
    """1 or more if the change is both large enough and sure."""
    start, at, stop = point
    before, after = point.levels(logs)
    if (size := abs(after - before)) < least:
        return size / least - 1  # these go first
    levels = np.repeat([before, after], [at - start, stop - at])
    deviation = 1.4826 * _median(np.abs(logs[start:stop] - levels)) + 1e-9
    # Neighbouring points are alike where a machine's load wanders, so they count as fewer.
    rest = np.clip(logs[start:stop] - levels, -3 * deviation, 3 * deviation)
    likeness = min(max(float(rest[1:] @ rest[:-1]) / (float(rest @ rest) + 1e-18), 0.0), 0.95)
    counts = (max(n * (1 - likeness) / (1 + likeness), 1) for n in (at - start, stop - at))
    sureness = size / (deviation * math.sqrt(sum(1 / each for each in counts))) / _LEAST_ERRORS
    spread = float(np.std(smooth[start:stop] - levels)) + 1e-9
    is_long = min(at - start, stop - at) >= len(logs) / 4
    plainness = min(size / _PLAIN_CHANGE, size / spread / _PLAIN_DEVIATIONS) * is_long
    return min(size / least, max(sureness, plainness))
