"""A model's steps, sorted into groups that may be compared with each other."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import groupby

from layerclock._results.intervals import Intervals, fault_in
from layerclock._results.lifecycle import PHASE_SPANS, LifecycleRecorder
from layerclock._results.losses import Losses
from layerclock._results.sites import Execution, Mode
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
        self._started: set[tuple[Mode, Execution, bool]] = set()  # outlives `clear`

    def add(self, steps: Iterable[Step], routes: Routes, lifecycle: LifecycleRecorder) -> None:
        placed = []
        for step in (step for step in steps if step.pieces):
            intervals = Intervals.of(step)
            route = routes.of(intervals)
            if not route.ran_model:  # it is another model's step, or one that has no markers
                continue
            if fault := fault_in(step):
                self.losses.steps[fault] += 1
                self.losses.spoilt += step.size
            else:
                fit_mode = step.mode if step.in_fit else None
                placed.append((self._tally_for(step, route), route, fit_mode, intervals))

        for (tally, route, fit_mode), group in groupby(placed, key=lambda item: item[:3]):
            alike = [intervals for *_, intervals in group]
            seconds = route.seconds(alike)
            tally.add(route, alike, seconds)
            for (mode, phase), span in PHASE_SPANS.items():
                if mode == fit_mode and (figure := Figure("phase", phase)) in route.figures:
                    lifecycle.add(span, seconds[:, route.figures.index(figure)].tolist())

    def clear(self) -> None:
        self.series.clear()
        self.losses = Losses()

    def best(self, mode: Mode) -> Series | None:
        """The series to report: the latest, preferring one that got past its warm-up."""
        return max(
            (series for series in self.series.values() if series.mode == mode),
            key=lambda series: (series.timed.steps > 0, series.shown.latest[-1].ends[-1]),
            default=None,
        )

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
