"""Turn a run's timeline into the parts of a `Profile` that are about the run as a whole."""

from __future__ import annotations

from layerclock._analysis.history import Series
from layerclock._analysis.kinds import GAP_FIGURES, Kind
from layerclock._analysis.shifts import Places, name_of, shifts_in
from layerclock._analysis.timeline import CURVES
from layerclock._model.records import COMPILED
from layerclock._model.run import Curve, Machine, Run, Shift, Spent, Stall, Stalled, StepKind

_MOST_SHIFTS = 50


def shifts_of(series: Series, places: Places) -> tuple[Shift, ...]:
    found = [shift for kind in series.timeline.kinds for shift in shifts_in(kind, places)]
    found.sort(key=lambda shift: abs(shift.after - shift.before), reverse=True)
    return tuple(found[:_MOST_SHIFTS])


def stalls_of(series: Series, places: Places) -> tuple[Stall, ...]:
    return tuple(
        Stall(*name_of(figure, places), number, seconds)
        for seconds, number, figure in sorted(series.timeline.stalls.longest, reverse=True)
    )


def run_of(
    series: Series, places: Places, machine: Machine | None, batch_size: float | None
) -> Run:
    """`batch_size` is for when the steps do not show theirs."""
    timeline = series.timeline
    firsts, means = timeline.curves.means()
    stalled = (
        Stalled(*name_of(figure, places), cause.count, cause.seconds, cause.period)
        for figure, cause in timeline.stalls.causes.items()
    )
    known = timeline.steps_with_samples
    is_known = known > (0 if batch_size is None else timeline.steps / 2)
    return Run(
        parts=tuple(
            Spent(part, seconds, min(timeline.longest[part], seconds), timeline.counts[part])
            for part, seconds in timeline.seconds.items()
            if seconds > 0
        ),
        steps=timeline.steps,
        warm_up_steps=series.warm_up.steps,
        batch_size=timeline.samples / known if is_known else batch_size,
        compilations=series.warm_up.steps if series.execution in COMPILED else 0,
        kinds=tuple(_kind(each, places, each is series.lone_first) for each in timeline.kinds),
        stalled=tuple(sorted(stalled, key=lambda each: each.seconds, reverse=True)),
        curve_steps=tuple(firsts.tolist()),
        curves=tuple(
            Curve(name, tuple(column.tolist()))
            for name, column in zip(CURVES, means.T, strict=False)
            if column.any()
        ),
        machine=machine,
    )


def _kind(kind: Kind, places: Places, is_warm_up: bool) -> StepKind:
    step, slowest = kind.step.timings()[None], int(kind.totals[len(GAP_FIGURES) :].argmax())
    path, phase = name_of(list(kind.columns)[len(GAP_FIGURES) + slowest], places)
    return StepKind(
        batch_shape=kind.shapes.most_common(1)[0][0],
        has_optimizer=kind.has_optimizer,
        frozen=len(kind.frozen),
        first_step=kind.first_step,
        count=kind.count,
        seconds=step.total,
        median=step.median,
        path=path,
        phase=phase,
        is_warm_up=is_warm_up,
    )
