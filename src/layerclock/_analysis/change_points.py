"""Find where a noisy series moves to another level and stays there."""

from __future__ import annotations

import math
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
        return float(np.median(before)), float(np.median(after))

    def size(self, series: Series) -> float:
        before, after = self.levels(series)
        return after - before


def change_points(logs: Series, shortest: int, least: float) -> list[ChangePoint]:
    """Cut too often, and then take back the weakest cut until all that remain are sure.

    `logs` are logarithms. A level lasts `shortest` points, and is `least` away from the last.
    """
    padded = np.pad(logs, 2, mode="reflect")
    smooth = np.median(np.lib.stride_tricks.sliding_window_view(padded, 5), axis=1)
    edges = [0, len(logs)]
    for _ in range(_SPLITS):
        spans = [span for span in pairwise(edges) if span[1] - span[0] >= 2 * shortest]
        edges = sorted([*edges, *(_best_cut(smooth, *span, shortest) for span in spans)])
    while len(edges) > 2:
        strengths = [
            _strength(logs, smooth, ChangePoint(*edges[i : i + 3]), least)
            for i in range(len(edges) - 2)
        ]
        if min(strengths) >= 1:
            break
        del edges[1 + strengths.index(min(strengths))]
        for i in range(1, len(edges) - 1):
            edges[i] = _best_cut(smooth, edges[i - 1], edges[i + 1], shortest)
    return [ChangePoint(*edges[i : i + 3]) for i in range(len(edges) - 2)]


def _best_cut(series: Series, start: int, stop: int, shortest: int) -> int:
    """The one that leaves the least squared error."""
    part, count = series[start:stop], stop - start
    left = np.arange(shortest, count - shortest + 1)
    gains = np.cumsum(part - part.mean())[left - 1] ** 2 / (left * (count - left))
    return start + int(left[gains.argmax()])


def _strength(logs: Series, smooth: Series, point: ChangePoint, least: float) -> float:
    """1 or more if the change is both large enough and sure."""
    start, at, stop = point
    size = abs(point.size(logs))
    levels = np.repeat(point.levels(logs), [at - start, stop - at])
    deviation = 1.4826 * float(np.median(np.abs(logs[start:stop] - levels))) + 1e-9
    # Neighbouring points are alike where a machine's load wanders, so they count as fewer.
    rest = np.clip(logs[start:stop] - levels, -3 * deviation, 3 * deviation)
    likeness = min(max(float(rest[1:] @ rest[:-1]) / (float(rest @ rest) + 1e-18), 0.0), 0.95)
    counts = (max(n * (1 - likeness) / (1 + likeness), 1) for n in (at - start, stop - at))
    sureness = size / (deviation * math.sqrt(sum(1 / each for each in counts))) / _LEAST_ERRORS
    spread = float(np.std(smooth[start:stop] - levels)) + 1e-9
    is_long = min(at - start, stop - at) >= len(logs) / 4
    plainness = min(size / _PLAIN_CHANGE, size / spread / _PLAIN_DEVIATIONS) * is_long
    return min(size / least, max(sureness, plainness))
