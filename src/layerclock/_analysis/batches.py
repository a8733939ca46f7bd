"""How long a framework's batches take as a whole, and how much of that is its callbacks."""

from __future__ import annotations

from typing import Literal, TypeAlias

import numpy as np

from layerclock._analysis.lifecycle_recorder import LifecycleRecorder
from layerclock._analysis.statistics import MAX_SAMPLES, Statistics
from layerclock._locks import new_lock
from layerclock._model.profile import Timing
from layerclock._model.records import MODES, Mode

Key: TypeAlias = tuple[Mode, Literal["batch", "epoch"]]

# Its mode, its callbacks' seconds for each step, and if it is part of a fit, its own seconds.
Batch: TypeAlias = tuple[Mode, float, float | None]

_SPANS = {"train": "train_batch", "test": "valid_batch"}


class Batches:
    def __init__(self, lifecycle: LifecycleRecorder) -> None:
        self._lifecycle = lifecycle
        self._lock = new_lock()
        self._recent: list[Batch] = []  # adding them up one by one would slow a short step
        self._callbacks: Statistics[Key] = Statistics()
        self._sizes: dict[Mode, tuple[float, int]] = {}  # samples and steps

    def clear(self) -> None:
        with self._lock:
            self._recent.clear()
            self._callbacks, self._sizes = Statistics(), {}

    def add(self, batch: Batch) -> None:
        self._recent.append(batch)
        if len(self._recent) >= MAX_SAMPLES:
            self._flush()

    def add_epoch(self, callback_seconds: float) -> None:
        with self._lock:
            self._callbacks.add([("train", "epoch")], np.array([[callback_seconds]]))

    def add_samples(self, mode: Mode, samples: float, steps: int) -> None:
        """A trainer's own count. A step that is traced for any batch size does not show it."""
        before = self._sizes.get(mode, (0.0, 0))
        self._sizes[mode] = before[0] + samples, before[1] + steps

    def mean_size(self, mode: Mode) -> float | None:
        samples, steps = self._sizes.get(mode, (0.0, 0))
        return samples / steps if steps else None

    def callback_timings(self) -> dict[Key, Timing]:
        """Also brings the lifecycle up to date."""
        self._flush()
        with self._lock:
            return self._callbacks.timings()

    def _flush(self) -> None:
        with self._lock:
            batches = self._recent[:]
            del self._recent[: len(batches)]
            for mode in MODES:
                own = [batch for batch in batches if batch[0] == mode]
                if own:
                    self._callbacks.add([(mode, "batch")], np.array([[each] for _, each, _ in own]))
                if whole := [seconds for *_, seconds in own if seconds is not None]:
                    self._lifecycle.add(_SPANS[mode], whole)
