"""What cost a run the most wall time."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from layerclock._analysis.groups import Group, in_both_passes
from layerclock._model.profile import Profile, Row, Timing
from layerclock._model.records import PASSES, Phase
from layerclock._model.run import OUTSIDE_STEP, Part, Run, Stalled

_OUTSIDE: tuple[Part, ...] = ("compiling", "validation", "callbacks", "gc", "between")
_MOST_ONE_OFF_COMPILATIONS = 2  # the second is for an epoch's last, smaller batch
_UNTIMED_SLACK = 1.5
_BY_CHANCE: tuple[Part, ...] = ("gc", "between")
_LEAST_BY_CHANCE = 0.05  # of the run
_MOST_OF_IT, _NEARLY_ALL = 2 / 3, 0.8


class Cause(NamedTuple):
    """A row's own pass, a group, a phase outside the rows, or a part of the run outside steps."""

    seconds: float  # over the run. With `every`, what lies in a step is scaled up to all steps.
    phase: Phase | None = None
    row: Row | None = None
    timing: Timing | None = None
    part: Part | None = None
    stalled: Stalled | None = None  # if stalls make up most of it
    is_one_off: bool = False  # a longer run would not pay it again
    group: Group | None = None
    is_own: bool = False  # the group without the layers in it


class Ranking(NamedTuple):
    first: Cause | None  # of those that grow with the run
    layer: Cause | None  # the slowest pass of a row, or the slowest part of repeated blocks
    one_off: Cause | None  # if that took longer still


def rank(profile: Profile, groups: Sequence[Group]) -> Ranking:
    """A phase or a part comes first only if it outweighs both passes of every layer or group."""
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

    def passes_of(row: Row) -> list[Cause]:
        timings = zip(PASSES, (row.forward_self, row.backward_self), strict=True)
        return [in_step(row.path, each, timing, row) for each, timing in timings if timing]

    def rows_in(group: Group, is_own: bool) -> list[list[Cause]]:
        return [passes_of(row) for x in ([group] if is_own else group.walk()) for row in x.rows]

    def seconds_in(group: Group, is_own: bool) -> float:
        return sum(map(_seconds, rows_in(group, is_own)))

    def cause_in(group: Group, is_own: bool) -> Cause | None:
        """The group, unless one of its rows or of its parts makes up most of it."""
        seconds, slowest = seconds_in(group, is_own), max(rows_in(group, is_own), key=_seconds)
        if _seconds(slowest) >= _MOST_OF_IT * seconds:
            return _largest(slowest)
        for child in () if is_own else group.children:
            if seconds_in(child, False) >= _MOST_OF_IT * seconds:
                return cause_in(child, False)
        timing = in_both_passes(group.rows, is_own, profile)
        return Cause(seconds, timing=timing, group=group, is_own=is_own)

    weights = {each: seconds_in(*each) for each in _nameable(x for x in groups if not x.parent)}
    heaviest = max(weights, key=weights.__getitem__, default=None)
    candidates = [x for group, _ in weights if group.count == 1 for x in passes_of(group.rows[0])]
    if heaviest and heaviest[0].count > 1 and (part := cause_in(*heaviest)):
        candidates.insert(0, part)  # narrowed down, it may be less than a layer of its own
    layer = _largest(candidates)
    others = [in_step(name, name, t) for name, t in profile._outside.items() if name]  # type: ignore[arg-type]
    others += _parts(run, profile) if run else _callbacks(profile)
    others += [Cause(unexplained, part="untimed")] if unexplained else []

    first = _largest([each for each in others if not (each.is_one_off or _is_minor(each, run))])
    if first is None or first.seconds <= max(weights.values(), default=0):
        first = layer or first
    one_off = _largest([each for each in others if each.is_one_off])
    return Ranking(
        first, layer, one_off if first and one_off and one_off.seconds > first.seconds else None
    )


def _nameable(groups: Iterable[Group]) -> Iterator[tuple[Group, bool]]:
    """What a verdict may name, and whether without the layers in it. These do not overlap.

    That the blocks take most of the time is no news, and each layer of theirs takes little. What
    tells is the part of a block, such as its MLP.
    """
    for group in groups:
        parent = group.parent
        is_wrapper = parent and parent.is_series and group.weight() > _NEARLY_ALL * parent.weight()
        is_part = group.count > 1 and not (is_wrapper or any(x.is_series for x in group.walk()))
        yield group, not is_part
        if not is_part:
            yield from _nameable(group.children)


def _is_minor(cause: Cause, run: Run | None) -> bool:
    """Where compiling is most of a short run, a few chance delays outweigh any one layer."""
    if not run or cause.part not in _BY_CHANCE:
        return False
    steps = run.spent("steady").seconds + run.spent("untimed").seconds
    return cause.seconds < min(_LEAST_BY_CHANCE * run.seconds, steps)


def _seconds(causes: Iterable[Cause]) -> float:
    return sum(each.seconds for each in causes)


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
