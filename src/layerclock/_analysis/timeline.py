"""One run from its start to its end: its wall time by part, its stalls and its history."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from layerclock._analysis.buckets import Buckets
from layerclock._analysis.kinds import GAP_FIGURES, Between, Kind, kind_for
from layerclock._analysis.stalls import Stalls
from layerclock._analysis.steps import Step
from layerclock._analysis.totals import Figure, StepPattern
from layerclock._analysis.wall_clock import STEPS, Gap, add_to
from layerclock._model.records import PHASES
from layerclock._model.run import OUTSIDE_STEP, PARTS, Part

CURVES = (*PHASES, *OUTSIDE_STEP.values())
_LONG_FIRST_WAIT = 0.1  # seconds. A wait for data in a warm-up step is no compilation.


class Timeline:
    def __init__(self, is_compiled: bool, on_gpu: bool) -> None:
        self._is_compiled, self._on_gpu = is_compiled, on_gpu
        self.steps = 0  # of all sorts
        self.seconds: dict[Part, float] = dict.fromkeys(PARTS, 0.0)
        self.longest: dict[Part, float] = dict.fromkeys(PARTS, 0.0)
        self.counts: dict[Part, int] = dict.fromkeys(PARTS, 0)
        self.samples = self.steps_with_samples = 0
        self.kinds: list[Kind] = []
        self.stalls = Stalls()
        self.curves = Buckets()
        self._new_phases: list[NDArray[np.float64]] = []
        self._new_gaps: list[Between] = []

    def add(
        self,
        pattern: StepPattern,
        steps: Sequence[Step],
        gaps: Sequence[Gap],
        seconds: NDArray[np.float64],
        gc: Sequence[float],
        is_warm_up: bool,
    ) -> None:
        """`seconds` has the figures of `pattern`, of which the first is the whole step."""
        outside, before = [], self.steps
        for step, gap, length, paused in zip(steps, gaps, seconds[:, 0].tolist(), gc, strict=True):
            paused = min(paused, step.wall)
            length = min(length, step.wall - paused)
            add_to(gap, "gc", paused)
            rest = step.wall - paused - length
            add_to(gap, "layerclock", own := min(rest, step.own) if step.role == "loop" else rest)
            add_to(gap, "between", rest - own)
            add_to(gap, "compiling" if is_warm_up else "steady", length)
            shared_by = self.add_gap(gap) + 1
            means = [gap.get(part, 0.0) / shared_by for part in OUTSIDE_STEP]
            outside.append(Between(self.steps, shared_by, *means))
            self.steps += 1
        if not (is_warm_up or self.kinds or self._is_compiled):  # a first step may be cut otherwise
            self.samples = self.steps_with_samples = 0
        if pattern.batch_size:
            self.samples += pattern.batch_size * (self.steps - before)
            self.steps_with_samples += self.steps - before
        if is_warm_up:
            self._find_first_waits(pattern, [each.number for each in outside], seconds)
            return
        kind_for(self.kinds, pattern, outside[0].number).add(pattern, seconds, outside)
        phases = np.zeros((len(outside), len(PHASES)))
        phases[:, list(map(CURVES.index, pattern.phases))] = seconds[
            :, list(pattern.phases.values())
        ]
        self._new_phases.append(phases)
        self._new_gaps += outside

    def add_gap(self, gap: Gap) -> int:
        """Return the number of untimed steps in it."""
        if skipped := round(gap.pop(STEPS, 0)):
            first = gap.pop("first_untimed", 0.0)
            add_to(gap, "compiling" if self._is_compiled else "untimed", first)
            # The host may only have been waiting for the GPU to work those steps off.
            for name in ("between", "callbacks") if self._on_gpu else ():
                add_to(gap, "untimed", gap.pop(name, 0.0))
            self.steps += skipped
        for name, seconds in gap.items():
            part: Part = name if name in self.seconds else "untimed"
            self.seconds[part] += seconds
            self.counts[part] += 1
            if seconds > self.longest[part]:
                self.longest[part] = seconds
        return skipped

    def digest(self, is_last: bool = False) -> None:
        if self._new_gaps:
            gaps, phases = np.array(self._new_gaps), np.vstack(self._new_phases)
            self.curves.add(gaps[:, 0].astype(np.int64), np.hstack([phases, gaps[:, 2:]]))
            self._new_phases, self._new_gaps = [], []
        for kind in self.kinds:
            found = kind.digest(is_last)
            figures = list(kind.columns) if found else []
            for number, excess, shared_by in found:
                outside, inside = np.split(excess, [len(GAP_FIGURES)])
                outside *= shared_by
                self.stalls.add(number, figures[int(excess.argmax())], float(excess.sum()))
                if inside.max() >= outside.max():  # the parts outside the step stay whole
                    self.move("steady", "stalls", max(float(inside.sum()), 0.0))

    def move(self, source: Part, target: Part, seconds: float) -> None:
        seconds = min(seconds, self.seconds[source])
        self.seconds[source] -= seconds
        self.seconds[target] += seconds
        self.counts[target] += 1
        self.longest[target] = max(self.longest[target], seconds)

    def _find_first_waits(
        self, pattern: StepPattern, numbers: Sequence[int], seconds: NDArray[np.float64]
    ) -> None:
        """As when a shuffle buffer is filled."""
        if (column := pattern.own.get(data := Figure("outside", "data"))) is not None:
            for number, wait in zip(numbers, seconds[:, column].tolist(), strict=True):
                if wait >= _LONG_FIRST_WAIT:
                    self.stalls.add(number, data, wait)
                    self.move("compiling", "stalls", wait)
