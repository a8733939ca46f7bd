"""A model's steps, sorted into groups that may be compared with each other."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import accumulate, groupby, pairwise
from typing import NamedTuple

import numpy as np

from layerclock._analysis.dropped import Dropped
from layerclock._analysis.intervals import Intervals
from layerclock._analysis.kinds import Between, Kind
from layerclock._analysis.lifecycle_recorder import PHASE_SPANS, LifecycleRecorder
from layerclock._analysis.loop_steps import LoopSteps, Tools
from layerclock._analysis.machine import Evidence
from layerclock._analysis.overhead import Stopwatch
from layerclock._analysis.steps import Step
from layerclock._analysis.timeline import Timeline
from layerclock._analysis.totals import StepPattern, StepPatterns, Totals
from layerclock._analysis.wall_clock import Gap, WallClock
from layerclock._model.records import COMPILED, Execution, Fault, Mode


@dataclass(eq=False)
class Series:
    """The steps of one mode that ran in one way."""

    mode: Mode
    execution: Execution
    on_gpu: bool
    of_loops: bool
    timed: Totals = field(default_factory=Totals)
    warm_up: Totals = field(default_factory=Totals)
    of_calls: bool = False
    calls_parts: bool = False  # some step has calls of layers from outside the model
    in_own_loop: bool = False
    first: tuple[StepPattern, Intervals] | None = None  # if it was warm-up
    lone_first: Kind | None = None  # its kind, if no other step is of that

    def __post_init__(self) -> None:
        self.timeline = Timeline(self.execution in COMPILED, self.on_gpu)

    @property
    def shown(self) -> Totals:
        return self.timed if self.timed.steps else self.warm_up

    def show_lone_first_step(self) -> None:
        """Such as the prefill before decoding. Unless it was compiled, it then counts as timed."""
        kinds = self.timeline.kinds
        if not self.first or not kinds or any(kind.fits(self.first[0]) for kind in kinds):
            return
        pattern, step = self.first
        self.lone_first, seconds = Kind(pattern, 0), pattern.seconds(step)
        self.lone_first.add(pattern, seconds, [Between(number=0)])
        kinds.insert(0, self.lone_first)
        if self.execution == "eager" and self.warm_up.steps == 1:
            self.warm_up = Totals()
            self.timed.add_as_first(pattern, step)
            self.timeline.move("compiling", "steady", float(seconds[0, 0]))


class Context(NamedTuple):
    """What adding steps needs, and a copy of the history shares with the original."""

    patterns: StepPatterns
    lifecycle: LifecycleRecorder
    tools: Tools


class _Destination(NamedTuple):
    series: Series
    is_warm_up: bool
    pattern: StepPattern
    fit_mode: Mode | None  # if the step is part of a fit


class History:
    def __init__(self) -> None:
        self.series: dict[tuple[Mode, Execution, bool, bool], Series] = {}
        self.dropped = Dropped()
        self.stopwatch = Stopwatch()
        self.wall_clock = WallClock()
        self.evidence = Evidence()
        # The phases of the steps of a trainer that runs a loop of the user's kind, if one does.
        self.loop_spans: LifecycleRecorder | None = None
        self._loops = LoopSteps()
        self._started: set[tuple[Mode, Execution, bool, bool]] = set()  # outlives `clear`

    def add(self, steps: Iterable[Step], context: Context, is_last: bool = False) -> None:
        steps = self._loops.feed(steps, context.tools)
        steps += self._loops.finish(context.tools) if is_last else []
        steps = [step for step in steps if step.pieces or step.sums]
        for is_long, group in groupby(steps, key=lambda step: bool(step.sums)):
            alike = list(group)
            if is_long:
                parts = [step.summed(context.tools.pauses) for step in alike]
                intervals = Intervals.joined(parts)
                sizes = [len(part.payers) for part in parts]
            else:
                intervals = Intervals.of([step.pieces for step in alike], context.tools.pauses)
                sizes = [step.size - len(step.pieces) for step in alike]
            self._add(alike, intervals, list(accumulate(sizes, initial=0)), context)
        for series in self.series.values():
            series.timeline.digest()

    def finish(self, series: Series, counts_costs: bool) -> None:
        """Count what was held back for later steps. Do this once, on a copy."""
        series.timeline.add_gap(self.wall_clock.take_rest(series.mode, series.in_own_loop))
        if not counts_costs:  # which slows a first step
            series.show_lone_first_step()
        series.timeline.digest(is_last=True)

    def _add(
        self, steps: list[Step], intervals: Intervals, edges: list[int], context: Context
    ) -> None:
        faults = np.maximum.reduceat(intervals.faults, edges[:-1]).tolist()
        gc = (np.add.reduceat(intervals.gc, edges[:-1]) / 1e9).tolist()
        patterns = context.patterns.of(intervals, pairwise(edges))

        last = 0
        for destination, alike in groupby(map(self._destination, steps, patterns, faults)):
            first, last = last, last + len(list(alike))
            if destination is None:
                for step, fault in zip(steps[first:last], faults[first:last], strict=True):
                    self.wall_clock.carry(step, is_untimed=bool(fault))
                continue
            series, is_warm_up, pattern, fit_mode = destination
            part = intervals.part(edges[first], edges[last])
            seconds = pattern.seconds(part)
            (series.warm_up if is_warm_up else series.timed).add(pattern, part, seconds)
            if is_warm_up and not series.timeline.steps:
                series.first = pattern, part.part(0, pattern.length)
            gaps = self._gaps_of(steps[first:last], series)
            series.timeline.add(
                pattern, steps[first:last], gaps, seconds, gc[first:last], is_warm_up
            )
            lifecycle = context.lifecycle
            if self.loop_spans and not fit_mode:
                lifecycle, fit_mode = self.loop_spans, "train" if pattern.has_backward else "test"
            for (mode, phase), span in PHASE_SPANS.items():
                if mode == fit_mode and phase in pattern.phases:
                    lifecycle.add(span, seconds[:, pattern.phases[phase]].tolist())

    def _gaps_of(self, steps: list[Step], series: Series) -> list[Gap]:
        is_new, is_compiled = not series.timeline.steps, series.execution != "eager"
        return [
            self.wall_clock.gap_of(step, series.mode, is_new and not index, is_compiled)
            for index, step in enumerate(steps)
        ]

    def clear(self) -> None:
        self.series.clear()
        if self.loop_spans:
            self.loop_spans.clear()
        self.stopwatch.clear()
        self.wall_clock.clear()
        self.evidence = Evidence()
        self.dropped = Dropped()

    def best(self, mode: Mode) -> Series | None:
        """The series to report: the latest, preferring whole steps past their warm-up."""
        return max(
            (series for series in self.series.values() if series.mode == mode),
            key=lambda series: (
                series.timed.steps > 0,
                series.of_loops,
                series.shown.latest[-1].ends[-1],
            ),
            default=None,
        )

    def _destination(self, step: Step, pattern: StepPattern, fault: int) -> _Destination | None:
        if not pattern.ran_model:  # it is another model's step, or one that has no markers
            return None
        if fault:
            self.dropped.steps[Fault(fault)] += 1
            self.dropped.spoilt += step.size + sum(int(each.repeats.sum()) for each in step.sums)
            return None
        mode: Mode = step.mode or ("train" if pattern.has_backward else "predict")
        key = (mode, pattern.execution, bool(pattern.streams), step.role == "loop")
        if key not in self.series:
            self.series[key] = Series(*key)
        # A compiled step says itself that it is the first: markers have just been put in it.
        warm_up = step.warm_up or (pattern.execution == "eager" and key not in self._started)
        self._started.add(key)
        series = self.series[key]
        series.of_calls = bool(step.called)
        series.calls_parts |= bool(step.called - {None})
        series.in_own_loop = step.loop is None
        return _Destination(series, warm_up, pattern, step.mode if step.in_fit else None)
