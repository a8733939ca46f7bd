"""The closing sentence: what cost the most wall time, and the usual remedy."""

from __future__ import annotations

from collections.abc import Sequence

from layerclock._analysis.causes import Cause, rank
from layerclock._analysis.costs import children_of, is_estimate, share
from layerclock._analysis.groups import Group, added, by_updates
from layerclock._analysis.outliers import heaviest_in
from layerclock._export.tables.group_prose import named
from layerclock._export.tables.run_prose import PHASE_NAMES, how_often, label_of, shares_of
from layerclock._export.text import ESTIMATE, duration, percent
from layerclock._model.profile import Profile

_REMEDIES = {
    "compiling": "Each input shape is compiled anew: pad batches to a few lengths and one size.",
    "validation": "Validate less often, on fewer samples or in larger batches.",
    "callbacks": "Log and save checkpoints less often.",
    "gc": "Call gc.freeze() once the model and data are set up, or keep fewer Python objects.",
    "between": "That is your loop's own code, such as loading data.",
    "untimed": "Something stalls or recompiles in them. To see what, instrument with every=1.",
    "data": "Prefetch batches, load them in parallel, or cache them.",
}
_DATA_STALLS = (
    "A shuffle buffer or a loader may restart each epoch: cache the data before it, or keep its "
    "workers alive."
)
_BETWEEN_BATCHES = "That is the trainer's own work, such as starting each epoch's iterator."
_WORTH_A_REMEDY = 0.2  # of the run
_SKEWED = 1.5  # the mean over the median
_WORTH_BLAMING = 0.25  # of the optimizer's time


def verdict(profile: Profile, groups: Sequence[Group]) -> str | None:
    first, layer, one_off = rank(profile, groups)
    if first is None:
        return None
    updates = _updates(first, groups, profile)
    sentence = f"Slowest: {_described(first, profile)}{updates}"
    if one_off:
        name = "one long pause" if one_off.part == "between" else _name(one_off, profile)
        sentence += f", second only to {'' if one_off.part == 'between' else 'one-off '}{name}"
    elif layer and first is not layer and not updates:
        sentence += ", more than any layer"
    others = (
        f"Of the layers, {_described(layer, profile)}." if layer and layer is not first else None
    )
    return " ".join(
        filter(None, [f"{sentence}.", _remedy(first, profile), others, _heaviest(layer, profile)])
    )


def _heaviest(cause: Cause | None, profile: Profile) -> str | None:
    """A group must not hide the one layer that would have been named without it."""
    if not (cause and cause.group):
        return None
    if not (found := heaviest_in(cause.group, "_both_self" if cause.is_own else "_both")):
        return None
    row, timing = found
    return f"Of these, {row.path} alone takes {percent(share(timing.total, profile))} of the step."


def _updates(cause: Cause, groups: Sequence[Group], profile: Profile) -> str:
    """Whose weights keep the optimizer busy. Stalls are no layer's doing."""
    if cause.phase != "optimizer" or cause.stalled or not cause.timing:
        return ""
    for group in by_updates(groups)[:1]:
        timing = added(group.rows, "_optimizer_self", profile)
        if timing and timing.total >= _WORTH_BLAMING * cause.timing.total:
            part = ESTIMATE * is_estimate(timing) + percent(timing.total / cause.timing.total)
            return f", of which {part} is to update {named(group)}"
    return ""


def _name(cause: Cause, profile: Profile) -> str:
    if group := cause.group:
        return named(group) + ", not counting the layers in them" * (
            cause.is_own and bool(group.children)
        )
    if row := cause.row:
        without = ", not counting the layers in it" * bool(children_of(profile.layers)[row.path])
        return f"the {cause.phase} pass of {row.path} ({row.type}){without}"
    if cause.part == "between":
        return "the time between steps"
    if cause.part == "untimed":
        return "what untimed steps take beyond timed ones"
    return label_of(cause.part, profile) if cause.part else PHASE_NAMES[str(cause.phase)]


def _described(cause: Cause, profile: Profile) -> str:
    name, run, timing = _name(cause, profile), profile._run, cause.timing
    if timing and not cause.stalled:
        in_all = timing.count == profile.step.count
        where = "of the step" if in_all else "of all steps' time"
        time = duration(timing.median)
        if not 1 / _SKEWED < timing.mean / (timing.median or 1) < _SKEWED:
            time = f"{duration(timing.mean)} on average"  # which is what the share is of
        time = ESTIMATE * is_estimate(timing) + time
        return f"{name}, at {time}, {percent(share(timing.total, profile))} {where}"
    if not run:
        return f"{name}, at {duration(cause.seconds / profile.step.count)} a step"
    if cause.part == "compiling":
        name = f"tracing and compiling, {run.compilations:,} times"
    stalls = f", most of it in {how_often(cause.stalled)}" if cause.stalled else ""
    # The same figure as in the header, whose percents are rounded so that they add up.
    shown = [f"{x}%" for _, seconds, x in shares_of(run) if x and seconds == cause.seconds]
    part = shown[0] if shown else percent(min(cause.seconds / (run.seconds or 1), 1))
    return f"{name}, at {duration(cause.seconds)}, {part} of the run{stalls}"


def _remedy(cause: Cause, profile: Profile) -> str | None:
    if (
        cause.row
        or cause.group
        or not profile._run
        or cause.seconds < _WORTH_A_REMEDY * profile._run.seconds
    ):
        return None
    if cause.phase == "data" and cause.stalled:
        return _DATA_STALLS
    if cause.part == "between" and profile.callbacks:
        return _BETWEEN_BATCHES
    return _REMEDIES.get(str(cause.part or cause.phase))
