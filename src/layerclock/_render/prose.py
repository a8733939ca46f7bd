"""The sentences above and below a table."""

from __future__ import annotations

from layerclock._render.lines import own_lines
from layerclock._render.text import counted, dimensions, duration, percent
from layerclock._results.profile import Profile
from layerclock._results.sites import PASSES

_EXECUTION = {"eager": "eager", "graph": "graph mode", "xla": "XLA"}


def header(profile: Profile) -> list[str]:
    facts = [profile.mode, _EXECUTION[profile.execution], profile.device]
    if profile.batch_shape is not None:
        facts.append(f"batch {dimensions(profile.batch_shape)}")
    if profile._only_warmup:
        steps = f"{counted(profile.step.count, 'step')}, all warm-up"
    else:
        steps = f"{counted(profile.step.count, 'step')} timed"
        steps += f", {counted(profile.warmup, 'warm-up step')} left out"
        steps += f" ({duration(profile._warmup_seconds)})" if profile.warmup else ""
    median = f"Median step {duration(profile.step.median)}"
    return [f"{profile.model}: {', '.join(facts)}", f"{median}; {steps}"]


def verdict(profile: Profile) -> str | None:
    """Name the slowest layer and pass. Time in a child counts for the child alone."""
    candidates = [
        (line.seconds(each), row, each, cost)
        for row, line in own_lines(profile)
        for each in PASSES
        if (cost := getattr(line, each))
    ]
    if not candidates:
        return None
    seconds, row, slow_pass, cost = max(candidates, key=lambda candidate: candidate[0])
    has_children = any(other.path.startswith(f"{row.path}/") for other in profile.layers)
    without = ", not counting the layers in it" if has_children else ""
    return (
        f"Slowest: the {slow_pass} pass of {row.path} ({row.type}){without}, at "
        f"{duration(cost.median)} a step, {percent(seconds / profile.step.total)} of the time."
    )
