"""Sort steps into kinds that do much the same work, and keep the history of each kind."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from layerclock._analysis.buckets import Buckets
from layerclock._analysis.stalls import Found, StallFilter, Steps
from layerclock._analysis.statistics import Statistics
from layerclock._analysis.totals import Figure, StepPattern
from layerclock._model.records import Shape
from layerclock._model.run import OUTSIDE_STEP

MOST_KINDS = 6  # any further ones join the last
_SIZE_RATIO = 4  # of two batches' numbers of elements

GAP_FIGURES = tuple(Figure("gap", part) for part in OUTSIDE_STEP)


class Between(NamedTuple):
    """The seconds of `GAP_FIGURES` for a timed step, shared with the untimed ones before it."""

    number: int
    shared_by: int = 1
    between: float = 0.0
    callbacks: float = 0.0
    gc: float = 0.0


def _size_of(shape: Shape | None) -> int | None:
    return None if shape is None or None in shape else max(math.prod(filter(None, shape)), 1)


class Kind:
    def __init__(self, pattern: StepPattern, first_step: int) -> None:
        self.first_step, self.count = first_step, 0
        self.has_optimizer = "optimizer" in pattern.phases
        self.shapes: Counter[Shape | None] = Counter()
        self.frozen: set[int] = set(pattern.frozen)
        self._trained: set[int] = set(pattern.trained)
        self._size = _size_of(pattern.batch_shape)
        # They do not overlap, and add up to the time from the end of one step to that of the next.
        self.columns = {figure: index for index, figure in enumerate(GAP_FIGURES)}
        self.totals = np.zeros(0)
        self.step: Statistics[None] = Statistics()
        self.history = Buckets()  # without the stalls
        self._filter = StallFilter()
        self._new: list[tuple[list[int], NDArray[np.float64]]] = []  # columns, and their values
        self._new_gaps: list[Between] = []

    def fits(self, pattern: StepPattern) -> bool:
        size = _size_of(pattern.batch_shape)
        if size and self._size and max(size, self._size) >= _SIZE_RATIO * min(size, self._size):
            return False
        return (
            self.has_optimizer == ("optimizer" in pattern.phases)
            and self.frozen.isdisjoint(pattern.trained)
            and self._trained.isdisjoint(pattern.frozen)
        )

    def add(
        self, pattern: StepPattern, seconds: NDArray[np.float64], gaps: Sequence[Between]
    ) -> None:
        self.count += len(gaps)
        self.shapes[pattern.batch_shape] += len(gaps)
        columns = [self.columns.setdefault(figure, len(self.columns)) for figure in pattern.own]
        self._new.append((columns, seconds[:, list(pattern.own.values())]))
        self._new_gaps += gaps

    def digest(self, is_last: bool) -> list[Found]:
        """Add up the new steps all at once, as steps of one pattern may come one by one."""
        if not self._new and not is_last:
            return []
        gaps = np.array(self._new_gaps).reshape(-1, len(Between._fields))
        numbers, shared_by = gaps[:, :2].T.astype(np.int64)
        seconds, row = np.zeros((len(gaps), len(self.columns))), 0
        seconds[:, : len(GAP_FIGURES)] = gaps[:, 2:]
        for columns, values in self._new:
            seconds[row : (row := row + len(values)), columns] = values
        self._new, self._new_gaps = [], []
        if len(numbers):
            self.totals = np.pad(self.totals, (0, seconds.shape[1] - len(self.totals)))
            self.totals += seconds.sum(axis=0)
            self.step.add([None], seconds[:, len(GAP_FIGURES) :].sum(axis=1, keepdims=True))
        steady, stalls = self._filter.feed(Steps(numbers, seconds, shared_by), is_last)
        self.history.add(steady.numbers, steady.seconds)
        return stalls


def kind_for(kinds: list[Kind], pattern: StepPattern, number: int) -> Kind:
    """The one among `kinds` to which step `number` belongs. It is added if there is none."""
    kind = next((each for each in kinds if each.fits(pattern)), None)
    if kind is None and len(kinds) < MOST_KINDS:
        kinds.append(Kind(pattern, number))
    return kind or kinds[-1]
