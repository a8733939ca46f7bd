"""Compare the parts of two runs' wall time, which no median shows."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from layerclock._analysis.judging import Judge, explained
from layerclock._analysis.noise import Estimate, around, pooled
from layerclock._model.comparison import Change
from layerclock._model.run import OUTSIDE_STEP, Part, Run

# A total has no spread to go by, so these limits stand in for one.
_LEAST_RATIO_OF_STEPS, _LEAST_RATIO, _LEAST_RATIO_OF_COMPILING = 1.1, 1.2, 2.0
_LEAST_SHARE, _LEAST_SHARE_OF_CHANCE = 0.03, 0.08  # of the run
_LEAST_SECONDS, _LEAST_SECONDS_OF_COMPILING = 0.05, 2.0  # in all
_BY_CHANCE: tuple[Part, ...] = ("stalls", "gc", "between")
_EXPOSURE_OF_CHANCE = 2  # these suffer most from a busy machine
_FEW = 4
_LONGEST_COMMON = 0.2  # seconds. Longer delays do not come often by chance.
_LONGEST_HICCUP = 2.0  # seconds. A pause between steps, as in a notebook, may have any length.
_RECURRING: tuple[Part, ...] = ("stalls", "validation", "callbacks", "gc", "between")


class Measured(NamedTuple):
    run: Run
    step: Estimate  # its median, in seconds
    scale: float  # from a step to the unit of the comparison


def compare_parts(
    before: Sequence[Measured],
    after: Sequence[Measured],
    judge: Judge,
    ratio: float,
    step_floor: float,
) -> dict[str, Change]:
    """In mean seconds a step. `ratio` and `step_floor` are the least that count for the steps."""
    sides = before, after
    steady = [pooled([_steady(each) for each in side]) for side in sides]
    parts = {
        part: [pooled([_part(x, part) for x in side]) for side in sides] for part in _RECURRING
    }
    totals = [steady[i].value + sum(each[i].value for each in parts.values()) for i in (0, 1)]
    whole = min(totals)
    # Both sides are as if they had this many steps, so a longer run's compiling is no faster.
    units = min(statistics.median(each.run.steps / each.scale for each in side) for side in sides)

    old, new = steady
    least = max(ratio, _LEAST_RATIO_OF_STEPS)
    changes = {"steady": judge.change("steady", old, new, step_floor, least)}
    for part, (old, new) in parts.items():
        share = _LEAST_SHARE_OF_CHANCE if part in _BY_CHANCE else _LEAST_SHARE
        floor = max(share * whole, _LEAST_SECONDS / units)
        if old.value or new.value:
            exposed = whole * (_EXPOSURE_OF_CHANCE if part in _BY_CHANCE else 1)
            changes[part] = judge.change(part, old, new, floor, max(least, _LEAST_RATIO), exposed)
    run = explained(Change("run", totals[0], totals[1], "noise"), list(changes.values()))
    if compiling := _compiling(before, after, judge, units, whole):
        changes["compiling"] = compiling
    is_undecided = run.within_noise and any(each._is_undecided for each in changes.values())
    return {"run": replace(run, _is_undecided=is_undecided), **changes}


def _steady(measured: Measured) -> Estimate:
    """A mean is taken to be as unsure as the median."""
    run, step, scale = measured
    seconds = run.spent("steady").seconds + run.spent("untimed").seconds
    mean = seconds / max(run.steps - run.warm_up_steps, 1)
    return step.times(mean / step.value * scale) if step.value else around(mean * scale, 0)


def _part(measured: Measured, part: Part) -> Estimate:
    """Its longest time may be a hiccup, so the range reaches down to what the others suggest."""
    run, spent = measured.run, measured.run.spent(part)
    seconds, others = spent.seconds, spent.seconds - spent.longest
    if part in _BY_CHANCE:
        hiccup = spent.longest if part == "between" else min(spent.longest, _LONGEST_HICCUP)
        for stalls in run.stalled if part == "between" else ():  # as when an iterator is freed
            if stalls.path == OUTSIDE_STEP[part] and stalls.count <= _FEW and not stalls.period:
                hiccup += stalls.seconds
        each, root = others / max(spent.count - 1, 1), math.sqrt(spent.count)
        luck = 2 * root * min(each, _LONGEST_COMMON)  # as in any count of rare events
        if part == "stalls" and run.stalled and run.stalled[0].period:  # they are no accident
            luck /= 4
        low, high = max(seconds - hiccup - luck, 0.0), seconds + luck
    else:
        low = (
            others / (spent.count - 1) * spent.count if spent.count > 1 else seconds / _LEAST_RATIO
        )
        low, high = min(low, seconds) / _LEAST_RATIO_OF_STEPS, seconds
    return Estimate(seconds, low, high).times(measured.scale / max(run.steps, 1))


def _compiling(
    before: Sequence[Measured], after: Sequence[Measured], judge: Judge, units: float, whole: float
) -> Change | None:
    """A compilation's time depends on what is in a cache, but their number does not."""
    old, new = (
        pooled([around(each.run.spent("compiling").seconds / units, 0) for each in side])
        for side in (before, after)
    )
    counts = [statistics.median(each.run.compilations for each in side) for side in (before, after)]
    seconds, ratio = _LEAST_SECONDS_OF_COMPILING, _LEAST_RATIO_OF_COMPILING
    if abs(counts[1] - counts[0]) > 1 and (counts[1] > counts[0]) == (new.value > old.value):
        seconds, ratio = _LEAST_SECONDS, _LEAST_RATIO
    floor = max(_LEAST_SHARE_OF_CHANCE * whole, seconds / units)
    return (
        judge.change("compiling", old, new, floor, ratio, whole) if old.value or new.value else None
    )
