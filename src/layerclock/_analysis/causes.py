"""What cost a run the most wall time."""

from __future__ import annotations

from typing import NamedTuple

from layerclock._model.profile import Profile, Row, Timing
from layerclock._model.records import PASSES, Phase
from layerclock._model.run import OUTSIDE_STEP, Part, Run, Stalled

_OUTSIDE: tuple[Part, ...] = ("compiling", "validation", "callbacks", "gc", "between")
_MOST_ONE_OFF_COMPILATIONS = 2  # the second is for an epoch's last, smaller batch
_UNTIMED_SLACK = 1.5


class Cause(NamedTuple):
    """A row's own pass, a phase outside the rows, or a part of the run outside its timed steps."""

    seconds: float  # over the run. With `every`, what lies in a step is scaled up to all steps.
    phase: Phase | None = None
    row: Row | None = None
    timing: Timing | None = None
    part: Part | None = None
    stalled: Stalled | None = None  # if stalls make up most of it
    is_one_off: bool = False  # a longer run would not pay it again


class Ranking(NamedTuple):
    first: Cause | None  # of those that grow with the run
    layer: Cause | None  # the slowest pass of a row
    one_off: Cause | None  # if that took longer still


def rank(profile: Profile) -> Ranking:
    """A phase or a part comes first only if it outweighs both passes of every row together."""
    run = profile._run
    stalled = {(each.path, each.phase): each for each in run.stalled} if run else {}
    scale, unexplained = _scale(profile)

    def in_step(path: str, phase: Phase, timing: Timing, row: Row | None = None) -> Cause:
        stalls = stalled.get((path, phase))
        stalling = stalls.seconds if stalls else 0.0
        seconds = max(timing.total - stalling, timing.min * timing.count) * scale + stalling
        return Cause(
            seconds, phase, row, timing, stalled=stalls if 2 * stalling > seconds else None
        )

    rows = [
        [
            in_step(row.path, each, timing, row)
            for each, timing in zip(PASSES, (row.forward_self, row.backward_self), strict=True)
            if timing
        ]
        for row in profile.layers
    ]
    others = [in_step(name, name, t) for name, t in profile._outside.items() if name]  # type: ignore[arg-type]
    others += _parts(run, profile) if run else _callbacks(profile)
    others += [Cause(unexplained, part="untimed")] if unexplained else []

    layer = _largest([each for row in rows for each in row])
    first = _largest([each for each in others if not each.is_one_off])
    if first is None or first.seconds <= max(
        (sum(x.seconds for x in row) for row in rows), default=0
    ):
        first = layer or first
    one_off = _largest([each for each in others if each.is_one_off])
    return Ranking(
        first, layer, one_off if first and one_off and one_off.seconds > first.seconds else None
    )


def _largest(causes: list[Cause]) -> Cause | None:
    return max(causes, key=lambda cause: cause.seconds, default=None)


def _scale(profile: Profile) -> tuple[float, float]:
    """All steps over the timed ones, and the time of untimed steps that this does not explain."""
    run = profile._run
    if not run or not (untimed := run.spent("untimed").seconds) or profile._only_warmup:
        return 1.0, 0.0
    steady = run.spent("steady").seconds
    expected = steady / profile.step.count * max(run.steps - profile.warmup - profile.step.count, 0)
    unexplained = untimed - expected if untimed > _UNTIMED_SLACK * expected else 0.0
    return 1 + (untimed - unexplained) / (steady or 1), unexplained


def _parts(run: Run, profile: Profile) -> list[Cause]:
    stalled = {each.path: each for each in run.stalled if each.phase == "other"}
    causes = []
    for part in _OUTSIDE:
        spent, stalls = run.spent(part), stalled.get(OUTSIDE_STEP.get(part, ""))
        seconds = spent.seconds
        if part == "compiling" and profile._only_warmup:  # the rows are of those very steps
            continue
        if part == "between" and 2 * spent.longest > seconds:  # as between two cells of a notebook
            causes.append(Cause(spent.longest, part=part, is_one_off=True))
            seconds, stalls = seconds - spent.longest, None
        is_one_off = part == "compiling" and run.compilations <= _MOST_ONE_OFF_COMPILATIONS
        stalls = stalls if stalls and 2 * stalls.seconds > seconds else None
        causes.append(Cause(seconds, part=part, stalled=stalls, is_one_off=is_one_off))
    return [each for each in causes if each.seconds]


def _callbacks(profile: Profile) -> list[Cause]:
    """For a profile saved without its run. On a GPU, they may have cost nothing."""
    if not profile.callbacks or profile.step_host:
        return []
    return [Cause(profile.callbacks.median * profile.step.count, part="callbacks")]
