"""The sentences about a run as a whole: its wall time, kinds of step, shifts and stalls."""

from __future__ import annotations

from collections.abc import Iterator

from layerclock._analysis.costs import samples_per_second, whole_percents
from layerclock._export.text import counted, dimensions, duration, percent, rate
from layerclock._model.profile import Profile
from layerclock._model.records import COMPILED, PASSES, Phase
from layerclock._model.run import OUTSIDE_STEP, WHOLE_STEP, Part, Run, Stalled, StepKind

PHASE_NAMES = {
    "data": "the wait for data",
    "forward": "the forward pass outside layers",
    "loss": "the loss",
    "backward": "the backward pass outside layers",
    "reduce": "the all-reduce",
    "optimizer": "the optimizer",
    "metrics": "the metrics",
    "other": "other (dispatch and any code outside the model)",
}
_LABELS: dict[Part, str] = {"steady": "steady steps", "untimed": "untimed steps", **OUTSIDE_STEP}
_NOTABLE_SHIFT = 0.01  # of the step
_NOTABLE_STALLS = 0.05  # of the run
_NOTABLE_KIND = 0.1  # of the steps, or of their time
_MOST_SENTENCES = 3
_NO_CULPRIT = " No part stands out, as when the machine's load changes."


def label_of(part: Part, profile: Profile) -> str:
    if part == "compiling" and profile.execution not in COMPILED:
        return "warm-up"
    return _LABELS.get(part, part)


def shares_of(run: Run) -> list[tuple[Part, float, int]]:
    """Each part with its seconds and its percent, largest first."""
    parts = sorted(run.parts, key=lambda each: -each.seconds)
    percents = whole_percents([each.seconds for each in parts])
    return [(each.part, each.seconds, share) for each, share in zip(parts, percents, strict=True)]


def throughput(profile: Profile, run: Run) -> str:
    if samples := samples_per_second(profile):
        return rate(samples, "samples")
    return rate(run.steps / (run.seconds or 1), "steps")


def wall_time(profile: Profile) -> str | None:
    if not (run := profile._run):
        return None
    parts = [f"{label_of(part, profile)} {share}%" for part, _, share in shares_of(run) if share]
    return f"Run {duration(run.seconds)}, {throughput(profile, run)}: {', '.join(parts)}"


def findings(profile: Profile) -> list[str]:
    run = profile._run
    return [*_kinds(profile, run), *_shifts(profile), *_stalls(profile, run)] if run else []


def how_often(stalls: Stalled) -> str:
    every = f", one every {stalls.period:,} steps" if (stalls.period or 0) > 1 else ""
    return f"{counted(stalls.count, 'stall')}{every}"


def _name(profile: Profile, path: str, phase: Phase) -> str:
    if phase in PASSES and path != phase and path in profile:
        return f"the {phase} pass of {path}"
    if path == OUTSIDE_STEP["between"]:
        return "the time between steps"
    return "the whole step" if path == WHOLE_STEP else PHASE_NAMES.get(path, path)


def _shifts(profile: Profile) -> Iterator[str]:
    least = _NOTABLE_SHIFT * profile.step.median
    shifts = [each for each in profile.shifts if abs(each.after - each.before) >= least]
    for shift in sorted(shifts[:_MOST_SENTENCES], key=lambda each: each.step):
        name = _name(profile, shift.path, shift.phase).removesuffix(" outside layers")
        way = "Slower" if shift.after > shift.before else "Faster"
        yield (
            f"{way} from step {shift.step:,}: {name}, from {duration(shift.before)} to "
            f"{duration(shift.after)}.{_NO_CULPRIT * (shift.path == WHOLE_STEP)}"
        )
    if len(shifts) > _MOST_SENTENCES:
        yield f"profile.shifts has {counted(len(shifts) - _MOST_SENTENCES, 'smaller change')} too."


def _stalls(profile: Profile, run: Run) -> Iterator[str]:
    for stalls in run.stalled[:_MOST_SENTENCES]:
        if stalls.seconds >= _NOTABLE_STALLS * run.seconds:
            name = _name(profile, stalls.path, stalls.phase)
            own = [x for x in profile.stalls if (x.path, x.phase) == (stalls.path, stalls.phase)]
            which = "It is" if stalls.count == 1 else "The longest is"
            at = f" {which} at step {own[0].step:,}." if own else ""
            yield f"Lost to {name}: {duration(stalls.seconds)} in {how_often(stalls)}.{at}"


def _kinds(profile: Profile, run: Run) -> Iterator[str]:
    steps, seconds = (sum(getattr(x, name) for x in run.kinds) for name in ("count", "seconds"))
    kinds = [
        kind
        for kind in run.kinds
        if kind.is_warm_up
        or max(kind.count / steps, kind.seconds / (seconds or 1)) >= _NOTABLE_KIND
    ]
    if len(kinds) < 2:
        return
    yield f"The steps are of {len(kinds)} kinds, and the table pools those that were timed:"
    for kind in kinds:
        first = " with its warm-up" if kind.is_warm_up else f" from step {kind.first_step:,} on"
        yield (
            f"- {_traits(kind, kinds)}: {counted(kind.count, 'step')} of {duration(kind.median)}"
            f"{first}, {percent(kind.seconds / (seconds or 1))} of their time. The slowest part is "
            f"{_name(profile, kind.path, kind.phase)}."
        )


def _traits(kind: StepKind, kinds: list[StepKind]) -> str:
    """Only those in which the kinds differ."""
    traits = {
        "batch_shape": f"batch {dimensions(kind.batch_shape or (None,))}",
        "has_optimizer": f"{'with' if kind.has_optimizer else 'without'} the optimizer",
        "frozen": f"{counted(kind.frozen, 'layer')} frozen",
    }
    differing = [
        text for name, text in traits.items() if len({getattr(x, name) for x in kinds}) > 1
    ]
    return ", ".join(differing) or traits["frozen"]
