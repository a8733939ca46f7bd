"""When Python stood still: to collect garbage, or for layerclock's own work between steps."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

_KEPT = 2**15  # a call of the model may wait for its backward pass long after it ran


class Stretches:
    """The latest of some stretches of time that do not overlap, in nanoseconds."""

    def __init__(self) -> None:
        self._starts = self._lengths = self._before = np.zeros(1, np.int64)

    def add(self, stretches: Sequence[Sequence[int]]) -> None:
        if stretches:
            starts, ends = np.array(stretches, np.int64).T
            self._starts = np.append(self._starts, starts)[-_KEPT:]
            self._lengths = np.append(self._lengths, ends - starts)[-_KEPT:]
            self._before = self._lengths.cumsum() - self._lengths

    def within(self, starts: NDArray[np.int64], ends: NDArray[np.int64]) -> NDArray[np.int64]:
        """How much of them lies between each start and its end."""
        if not len(starts) or self._starts[-1] + self._lengths[-1] <= starts.min():
            return np.zeros(len(starts), np.int64)
        return (self._until(ends) - self._until(starts)).clip(0)

    def _until(self, times: NDArray[np.int64]) -> NDArray[np.int64]:
        last = np.maximum(np.searchsorted(self._starts, times, "right") - 1, 0)
        into = np.clip(times - self._starts[last], 0, self._lengths[last])
        return np.asarray(self._before[last] + into)


class Pauses:
    def __init__(self) -> None:
        self.gc, self.own = Stretches(), Stretches()

    def add(self, pauses: Sequence[Sequence[int]]) -> None:
        """Each is a start, an end, and whether it was a garbage collection."""
        self.gc.add([(start, end) for start, end, is_gc in pauses if is_gc])
        self.own.add([(start, end) for start, end, is_gc in pauses if not is_gc])
