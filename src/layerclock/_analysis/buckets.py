"""The history of many quantities over a run of any length, in bounded memory."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

MOST_BUCKETS = 256


class Buckets:
    """Sums over equally many steps each. When all are full, neighbours are joined in pairs."""

    def __init__(self) -> None:
        self._sums = np.zeros((0, 0), np.float32)
        self._firsts = np.zeros(0, np.int64)
        self._open = np.zeros(0)  # a long sum needs more digits than a finished one
        self._open_first = self._open_steps = 0
        self.width = 1  # in steps

    def add(self, numbers: NDArray[np.int64], seconds: NDArray[np.float64]) -> None:
        """`seconds` has a row for each of the steps `numbers`. Later calls may add columns."""
        if new := seconds.shape[1] - len(self._open):
            self._sums, self._open = (
                np.pad(self._sums, ((0, 0), (0, new))),
                np.pad(self._open, (0, new)),
            )
        while len(numbers):
            room = MOST_BUCKETS - len(self._sums)
            whole = 0 if self._open_steps else min(len(numbers) // self.width, room)
            taken = whole * self.width or min(self.width - self._open_steps, len(numbers))
            if whole:
                sums = seconds[:taken].reshape(whole, self.width, -1).sum(axis=1)
                self._close(numbers[: taken : self.width], sums)
            else:
                self._fill(int(numbers[0]), seconds[:taken])
            numbers, seconds = numbers[taken:], seconds[taken:]

    def means(self) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
        """The number of each bucket's first step, and its mean seconds a step."""
        means = self._sums.astype(np.float64) / self.width
        if 2 * self._open_steps < self.width:
            return self._firsts, means
        last = self._open / self._open_steps
        return np.append(self._firsts, self._open_first), np.vstack([means, last])

    def _fill(self, first: int, seconds: NDArray[np.float64]) -> None:
        if not self._open_steps:
            self._open_first, self._open = first, np.zeros_like(self._open)
        self._open += seconds.sum(axis=0)
        self._open_steps += len(seconds)
        if self._open_steps == self.width:
            self._open_steps = 0
            self._close(np.array([self._open_first]), self._open[None])

    def _close(self, firsts: NDArray[np.int64], sums: NDArray[np.float64]) -> None:
        self._firsts = np.append(self._firsts, firsts)
        self._sums = np.vstack([self._sums, sums.astype(np.float32)])
        if len(self._sums) == MOST_BUCKETS:
            self._firsts, self._sums = self._firsts[::2], self._sums[::2] + self._sums[1::2]
            self.width *= 2
