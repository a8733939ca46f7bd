"""The time that a framework's callbacks take between steps."""

from __future__ import annotations

import threading
from typing import Literal, TypeAlias

import numpy as np

from layerclock._results.profile import Timing
from layerclock._results.sites import Mode
from layerclock._results.statistics import MAX_SAMPLES, Statistics

Key: TypeAlias = tuple[Mode, Literal["batch", "epoch"]]


class CallbackTimes:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.clear()

    def clear(self) -> None:
        with self._lock:
            self._statistics: Statistics[Key] = Statistics()
            self._recent: dict[Key, list[float]] = {}  # NumPy is too slow to call for each batch

    def add(self, key: Key, seconds: float) -> None:
        with self._lock:
            recent = self._recent.setdefault(key, [])
            recent.append(seconds)
            if len(recent) >= MAX_SAMPLES:
                self._flush()

    def timings(self) -> dict[Key, Timing]:
        with self._lock:
            self._flush()
            return self._statistics.timings()

    def _flush(self) -> None:
        while self._recent:
            key, seconds = self._recent.popitem()
            self._statistics.add([key], np.array(seconds)[:, None])
