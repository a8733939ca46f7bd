"""A model's steps, sorted into groups that may be compared with each other."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import accumulate, groupby, pairwise

import numpy as np

from layerclock._analysis.dropped import Dropped
from layerclock._analysis.intervals import Intervals
from layerclock._analysis.lifecycle_recorder import PHASE_SPANS, LifecycleRecorder
from layerclock._analysis.overhead import Stopwatch
from layerclock._analysis.steps import Step
from layerclock._analysis.totals import Figure, StepPattern, StepPatterns, Totals
from layerclock._model.records import Execution, Fault, Mode


@dataclass
class Series:
    """The steps of one mode that ran in one way."""

    mode: Mode
    execution: Execution
    on_gpu: bool
    timed: Totals = field(default_factory=Totals)
    warm_up: Totals = field(default_factory=Totals)
    of_calls: bool = False
    calls_parts: bool = False  # some step has calls of layers from outside the model

    @property
    def shown(self) -> Totals:
        return self.timed if self.timed.steps else self.warm_up


class History:
    def __init__(self) -> None:
        self.series: dict[tuple[Mode, Execution, bool], Series] = {}
        self.dropped = Dropped()
        self.stopwatch = Stopwatch()
        self._started: set[tuple[Mode, Execution, bool]] = set()  # outlives `clear`

    def add(
        self, steps: Iterable[Step], patterns: StepPatterns, lifecycle: LifecycleRecorder
    ) -> None:
        steps = [step for step in steps if step.pieces or step.sums]
        for is_long, group in groupby(steps, key=lambda step: bool(step.sums)):
            alike = list(group)
            if is_long:
                parts = [step.summed() for step in alike]
                intervals = Intervals.joined(parts)
                sizes = [len(part.payers) for part in parts]
            else:
                intervals = Intervals.of([step.pieces for step in alike])
                sizes = [step.size - len(step.pieces) for step in alike]
            self._add(alike, intervals, list(accumulate(sizes, initial=0)), patterns, lifecycle)

    def _add(
        self,
        steps: list[Step],
        intervals: Intervals,
        edges: list[int],
        patterns: StepPatterns,
        lifecycle: LifecycleRecorder,
    ) -> None:
        faults = np.maximum.reduceat(intervals.faults, edges[:-1]).tolist()
        destinations = map(
            self._destination, steps, patterns.of(intervals, pairwise(edges)), faults
        )

        first = 0
        for destination, alike in groupby(destinations):
            last = first + len(list(alike))
            part, first = intervals.part(edges[first], edges[last]), last
            if destination is None:
                continue
            totals, pattern, fit_mode = destination
            seconds = pattern.seconds(part)
            totals.add(pattern, part, seconds)
            for (mode, phase), span in PHASE_SPANS.items():
                if mode == fit_mode and (figure := Figure("phase", phase)) in pattern.figures:
                    lifecycle.add(span, seconds[:, pattern.figures.index(figure)].tolist())

    def clear(self) -> None:
        self.series.clear()
        self.stopwatch.clear()
        self.dropped = Dropped()

    def best(self, mode: Mode) -> Series | None:
        """The series to report: the latest, preferring one that got past its warm-up."""
        return max(
            (series for series in self.series.values() if series.mode == mode),
            key=lambda series: (series.timed.steps > 0, series.shown.latest[-1].ends[-1]),
            default=None,
        )

    def _destination(
        self, step: Step, pattern: StepPattern, fault: int
    ) -> tuple[Totals, StepPattern, Mode | None] | None:
        """Where a step is counted, and its mode if it is part of a fit."""
        if not pattern.ran_model:  # it is another model's step, or one that has no markers
            return None
        if fault:
            self.dropped.steps[Fault(fault)] += 1
            self.dropped.spoilt += step.size + sum(int(each.repeats.sum()) for each in step.sums)
            return None
        return self._totals_for(step, pattern), pattern, step.mode if step.in_fit else None

    def _totals_for(self, step: Step, pattern: StepPattern) -> Totals:
        mode: Mode = step.mode or ("train" if pattern.has_backward else "predict")
        key = (mode, pattern.execution, bool(pattern.streams))
        if key not in self.series:
            self.series[key] = Series(*key)
        # A compiled step says itself that it is the first: markers have just been put in it.
        warm_up = step.warm_up or (pattern.execution == "eager" and key not in self._started)
        self._started.add(key)
        series = self.series[key]
        series.of_calls = bool(step.called)
        series.calls_parts |= bool(step.called - {None})
        return series.warm_up if warm_up else series.timed
