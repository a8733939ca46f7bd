"""The tree of a training run, from the whole fit down to the parts of a batch."""

from __future__ import annotations

import time
from array import array
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias, overload

from layerclock._errors import UnknownNameError

# Each span keeps this many durations. Its count, max and average stay exact beyond that.
MAX_DURATIONS = 1_000_000

# Names and levels, parents first.
FASTAI_SPANS: Mapping[str, int] = {
    "fit": 0,
    "epoch": 1,
    "train": 2,
    "train_batch": 3,
    "train_pred": 4,
    "train_loss": 4,
    "train_backward": 4,
    "train_step": 4,
    "train_zero_grad": 4,
    "valid": 2,
    "valid_batch": 3,
    "valid_pred": 4,
    "valid_loss": 4,
}
SPANS = {name: level for name, level in FASTAI_SPANS.items() if name != "train_zero_grad"}

# The spans that are phases of a step, by mode and phase.
PHASE_SPANS: Mapping[tuple[str, str], str] = {
    ("train", "forward"): "train_pred",
    ("train", "loss"): "train_loss",
    ("train", "backward"): "train_backward",
    ("train", "optimizer"): "train_step",
    ("test", "forward"): "valid_pred",
    ("test", "loss"): "valid_loss",
}

Stats: TypeAlias = tuple[str, int, list[float]]


@dataclass
class Durations:
    count: int = 0
    total: float = 0.0
    max: float = 0.0
    kept: array[float] = field(default_factory=lambda: array("d"))


class Lifecycle:
    """How long each part of `fit` took, each time, warm-up included."""

    def __init__(self, spans: Mapping[str, Durations]) -> None:
        self._spans = spans

    @overload
    def get_stats(self, name: None = None) -> list[Stats]: ...
    @overload
    def get_stats(self, name: str) -> Stats: ...
    def get_stats(self, name: str | None = None) -> Stats | list[Stats]:
        """`(name, level, seconds of each call)` for one span, or a list of that for all."""
        names = _names(name, self._spans)
        stats = [(each, FASTAI_SPANS[each], self._spans[each].kept.tolist()) for each in names]
        return stats if name is None else stats[0]

    def print_stats(self, name: str | None = None) -> None:
        """Print a line for one span, or for all."""
        print("\n".join(map(self._line, _names(name, self._spans))))

    def __repr__(self) -> str:
        return "\n".join(map(self._line, self._spans))

    def _line(self, name: str) -> str:
        span, label = self._spans[name], "  " * FASTAI_SPANS[name] + name
        if not span.count:
            return f"{label} has no data"
        average = span.total / span.count
        return f"{label} called {span.count} times, max {span.max:.6f} s, avg {average:.6f} s"


def _names(name: str | None, known: Collection[str]) -> list[str]:
    if name is not None and name not in known:
        raise UnknownNameError(f"The lifecycle has no {name!r}. It has {', '.join(known)}.")
    return list(known) if name is None else [name]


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
        self._spans |= {each: Durations() for each in _names(name, self._levels)}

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

    def snapshot(self) -> Lifecycle:
        return Lifecycle({name: replace(s, kept=s.kept[:]) for name, s in self._spans.items()})

    def _end_from(self, level: int) -> None:
        """End what was left open at this level and below. A batch that never ended did not run."""
        for name in [name for name in reversed(self._open) if self._levels[name] >= level]:
            begun = self._open.pop(name)
            if not name.endswith("_batch"):
                self.add(name, [self._clock() - begun])
