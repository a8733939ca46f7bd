"""The closing sentence: what cost the most wall time, and the usual remedy."""

from __future__ import annotations

from layerclock._analysis.causes import Cause, rank
from layerclock._analysis.costs import children_of, is_estimate, share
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


def verdict(profile: Profile) -> str | None:
    first, layer, one_off = rank(profile)
    if first is None:
        return None
    sentence = f"Slowest: {_described(first, profile)}"
    if one_off:
        name = "one long pause" if one_off.part == "between" else _name(one_off, profile)
        sentence += f", second only to {'' if one_off.part == 'between' else 'one-off '}{name}"
    elif layer and first is not layer:
        sentence += ", more than any layer"
    others = (
        f"Of the layers, {_described(layer, profile)}." if layer and layer is not first else None
    )
    return " ".join(filter(None, [f"{sentence}.", _remedy(first, profile), others]))


def _name(cause: Cause, profile: Profile) -> str:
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
    if cause.row or not profile._run or cause.seconds < _WORTH_A_REMEDY * profile._run.seconds:
        return None
    if cause.phase == "data" and cause.stalled:
        return _DATA_STALLS
    if cause.part == "between" and profile.callbacks:
        return _BETWEEN_BATCHES
    return _REMEDIES.get(str(cause.part or cause.phase))
