"""Running statistics of many quantities at once, in bounded memory."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from layerclock._model.profile import Timing

MAX_SAMPLES = 1024

Key = TypeVar("Key", bound=Hashable)


class Statistics(Generic[Key]):
    """Exact count, total, min and max for each key, with a uniform sample of its values."""

    def __init__(self) -> None:
        self.columns: dict[Key, int] = {}  # in order of first appearance
        self._count = np.zeros(0, np.int64)
        self._total, self._min, self._max = np.zeros(0), np.zeros(0), np.zeros(0)
        self._samples = np.zeros((0, 0))
        self._random = np.random.default_rng(0)  # never the user's generator

    def add(self, keys: Sequence[Key], seconds: NDArray[np.float64]) -> None:
        """`seconds` has a row for each step and a column for each key."""
        columns = np.array([self.columns.setdefault(key, len(self.columns)) for key in keys])
        self._make_room(len(seconds))
        self._sample(columns, seconds)
        self._count[columns] += len(seconds)
        self._total[columns] += seconds.sum(axis=0)
        self._min[columns] = np.minimum(self._min[columns], seconds.min(axis=0))
        self._max[columns] = np.maximum(self._max[columns], seconds.max(axis=0))

    def total(self, key: Key) -> float:
        return float(self._total[self.columns[key]]) if key in self.columns else 0.0

    def timings(self) -> dict[Key, Timing]:
        result = {}
        keys, sizes = list(self.columns), np.minimum(self._count, MAX_SAMPLES)
        for size in np.unique(sizes[sizes > 0]).tolist():
            (columns,) = np.nonzero(sizes == size)
            samples = self._samples[:size, columns]
            medians, p95s = np.quantile(samples, [0.5, 0.95], axis=0).tolist()
            for i, column in enumerate(columns.tolist()):
                count, total = int(self._count[column]), float(self._total[column])
                result[keys[column]] = Timing(
                    count=count,
                    total=total,
                    mean=total / count,
                    median=medians[i],
                    p95=p95s[i],
                    min=float(self._min[column]),
                    max=float(self._max[column]),
                    samples=tuple(samples[:, i].tolist()),
                )
        return result

    def _make_room(self, steps: int) -> None:
        if new := len(self.columns) - len(self._count):
            self._count = np.pad(self._count, (0, new))
            self._total = np.pad(self._total, (0, new))
            self._min = np.pad(self._min, (0, new), constant_values=np.inf)
            self._max = np.pad(self._max, (0, new))
        rows, needed = len(self._samples), int(self._count.max()) + steps
        more_rows = min(2 * needed, MAX_SAMPLES) - rows if needed > rows else 0
        if new or more_rows:
            self._samples = np.pad(self._samples, ((0, more_rows), (0, new)))

    def _sample(self, columns: NDArray[np.int64], seconds: NDArray[np.float64]) -> None:
        """Reservoir sampling. One draw serves a whole step, so the keys keep the same steps."""
        seen = self._count[columns] + np.arange(len(seconds))[:, None]
        draws = (self._random.random((len(seconds), 1)) * (seen + 1)).astype(np.int64)
        slots = np.where(seen < MAX_SAMPLES, seen, draws)
        step, key = np.nonzero(slots < MAX_SAMPLES)
        self._samples[slots[step, key], columns[key]] = seconds[step, key]
