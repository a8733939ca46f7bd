"""A model's steps, sorted into groups that may be compared with each other."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import accumulate, groupby, pairwise

import numpy as np

from layerclock._results.intervals import Intervals
from layerclock._results.lifecycle import PHASE_SPANS, LifecycleRecorder
from layerclock._results.losses import Losses
from layerclock._results.sampling import Laps
from layerclock._results.sites import Execution, Fault, Mode
from layerclock._results.steps import Step
from layerclock._results.tally import Figure, Route, Routes, Tally


@dataclass
class Series:
    """The steps of one mode that ran in one way."""

    mode: Mode
    execution: Execution
    on_gpu: bool
    timed: Tally = field(default_factory=Tally)
    warm_up: Tally = field(default_factory=Tally)
    of_calls: bool = False

    @property
    def shown(self) -> Tally:
        return self.timed if self.timed.steps else self.warm_up


class History:
    def __init__(self) -> None:
        self.series: dict[tuple[Mode, Execution, bool], Series] = {}
        self.losses = Losses()
        self.laps = Laps()
        self._started: set[tuple[Mode, Execution, bool]] = set()  # outlives `clear`

    def add(self, steps: Iterable[Step], routes: Routes, lifecycle: LifecycleRecorder) -> None:
        steps = [step for step in steps if step.pieces]
        if not steps:
            return
        intervals = Intervals.of([step.pieces for step in steps])
        edges = list(accumulate((step.size - len(step.pieces) for step in steps), initial=0))
        faults = np.maximum.reduceat(intervals.faults, edges[:-1]).tolist()
        places = map(self._place, steps, routes.of(intervals, pairwise(edges)), faults)

        first = 0
        for place, alike in groupby(places):
            last = first + len(list(alike))
            part, first = intervals.part(edges[first], edges[last]), last
            if place is None:
                continue
            tally, route, fit_mode = place
            seconds = route.seconds(part)
            tally.add(route, part, seconds)
            for (mode, phase), span in PHASE_SPANS.items():
                if mode == fit_mode and (figure := Figure("phase", phase)) in route.figures:
                    lifecycle.add(span, seconds[:, route.figures.index(figure)].tolist())

    def clear(self) -> None:
        self.series.clear()
        self.laps.clear()
        self.losses = Losses()

    def best(self, mode: Mode) -> Series | None:
        """The series to report: the latest, preferring one that got past its warm-up."""
        return max(
            (series for series in self.series.values() if series.mode == mode),
            key=lambda series: (series.timed.steps > 0, series.shown.latest[-1].ends[-1]),
            default=None,
        )

    def _place(
        self, step: Step, route: Route, fault: int
    ) -> tuple[Tally, Route, Mode | None] | None:
        """Where a step is counted, and its mode if it is part of a fit."""
        if not route.ran_model:  # it is another model's step, or one that has no markers
            return None
        if fault:
            self.losses.steps[Fault(fault)] += 1
            self.losses.spoilt += step.size
            return None
        return self._tally_for(step, route), route, step.mode if step.in_fit else None

    def _tally_for(self, step: Step, route: Route) -> Tally:
        mode: Mode = step.mode or ("train" if route.has_backward else "predict")
        key = (mode, route.execution, bool(route.streams))
        if key not in self.series:
            self.series[key] = Series(*key)
        # A compiled step says itself that it is the first: markers have just been put in it.
        warm_up = step.warm_up or (route.execution == "eager" and key not in self._started)
        self._started.add(key)
        series = self.series[key]
        series.of_calls = step.is_call
        return series.warm_up if warm_up else series.timed
