"""Build the tree of a training run from a trainer's events."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from layerclock._model.lifecycle import SPANS, Durations, Lifecycle, span_names

# Each span keeps this many durations. Its count, max and average stay exact beyond that.
MAX_DURATIONS = 1_000_000

# The spans that are phases of a step, by mode and phase.
PHASE_SPANS: Mapping[tuple[str, str], str] = {
    ("train", "forward"): "train_pred",
    ("train", "loss"): "train_loss",
    ("train", "backward"): "train_backward",
    ("train", "optimizer"): "train_step",
    ("test", "forward"): "valid_pred",
    ("test", "loss"): "valid_loss",
}


class LifecycleRecorder:
    """Fed by a framework's callbacks, which may skip the end of a span."""

    def __init__(
        self, clock: Callable[[], float] = time.perf_counter, spans: Mapping[str, int] = SPANS
    ) -> None:
        self._clock, self._levels = clock, spans
        self._open: dict[str, float] = {}
        self._spans: dict[str, Durations] = {}
        self.clear()

    def clear(self, name: str | None = None) -> None:
        self._spans |= {each: Durations() for each in span_names(name, self._levels)}

    def begin(self, name: str, at: float | None = None) -> None:
        self._end_from(self._levels[name])
        self._open[name] = self._clock() if at is None else at

    def end(self, name: str) -> None:
        if name in self._open:
            self._end_from(self._levels[name] + 1)
            self.add(name, [self._clock() - self._open.pop(name)])

    def abandon(self) -> None:
        """Drop the open spans, when it is not known how long ago they ended."""
        self._open.clear()

    def add(self, name: str, seconds: Sequence[float]) -> None:
        span = self._spans[name]
        span.kept.extend(seconds[: MAX_DURATIONS - len(span.kept)])
        span.count += len(seconds)
        span.total += sum(seconds)
        span.max = max(span.max, max(seconds))

    def is_open(self, name: str) -> bool:
        return name in self._open

    def snapshot(self, more: LifecycleRecorder | None = None) -> Lifecycle:
        """With the spans that `more` has."""
        spans = self._spans | {n: s for n, s in (more._spans if more else {}).items() if s.count}
        return Lifecycle({name: replace(s, kept=s.kept[:]) for name, s in spans.items()})

    def _end_from(self, level: int) -> None:
        """End what was left open at this level and below. A batch that never ended did not run."""
        for name in [name for name in reversed(self._open) if self._levels[name] >= level]:
            begun = self._open.pop(name)
            if not name.endswith("_batch"):
                self.add(name, [self._clock() - begun])
