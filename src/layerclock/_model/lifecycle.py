"""The tree of a training run, from the whole fit down to the parts of a batch."""

from __future__ import annotations

from array import array
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias, overload

from layerclock._errors import UnknownNameError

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
        names = span_names(name, self._spans)
        stats = [(each, FASTAI_SPANS[each], self._spans[each].kept.tolist()) for each in names]
        return stats if name is None else stats[0]

    def print_stats(self, name: str | None = None) -> None:
        """Print a line for one span, or for all."""
        print("\n".join(map(self._line, span_names(name, self._spans))))

    def __repr__(self) -> str:
        return "\n".join(map(self._line, self._spans))

    def _line(self, name: str) -> str:
        span, label = self._spans[name], "  " * FASTAI_SPANS[name] + name
        if not span.count:
            return f"{label} has no data"
        average = span.total / span.count
        return f"{label} called {span.count} times, max {span.max:.6f} s, avg {average:.6f} s"


def span_names(name: str | None, known: Collection[str]) -> list[str]:
    if name is not None and name not in known:
        raise UnknownNameError(f"The lifecycle has no {name!r}. It has {', '.join(known)}.")
    return list(known) if name is None else [name]
