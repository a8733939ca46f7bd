"""The sentences above and below a table."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from layerclock._analysis.costs import Cost, children_of, share, spread
from layerclock._export.tables.lines import Line, own_lines
from layerclock._export.text import counted, dimensions, duration, percent, printable
from layerclock._model.profile import Profile, Row
from layerclock._model.records import PASSES

EXECUTION_NAMES = {"eager": "eager", "graph": "graph mode", "xla": "XLA", "fhe": "encrypted (FHE)"}
_PARTS = {
    "data": "the wait for data",
    "forward": "the forward pass outside layers",
    "loss": "the loss",
    "backward": "the backward pass outside layers",
    "reduce": "the all-reduce",
    "optimizer": "the optimizer",
    "metrics": "the metrics",
    "other": "other (dispatch and any code outside the model)",
}
STEPS_ARE_CALLS = (
    "A step here is one call of the model with any backward pass. To time the rest of your loop "
    "too, put its body in `with layerclock.step():`."
)
_STALL = 1.25  # of the mean over the median
_TOLERATED_OVERHEAD = 0.10
_LEAST_MEASURED = 3  # with fewer, one stall would raise the warning
_LEAST_LEAD = 100e-6  # seconds. With less queued than this, the GPU is waiting for the host.


def where(profile: Profile) -> str:
    return (
        profile.device if profile._worker is None else f"worker {profile._worker} {profile.device}"
    )


def header(profile: Profile) -> list[str]:
    facts = [profile.mode, EXECUTION_NAMES[profile.execution], where(profile)]
    if profile.batch_shape is not None:
        facts.append(f"batch {dimensions(profile.batch_shape)}")
    if profile._only_warmup:
        steps = f"{counted(profile.step.count, 'step')}, all warm-up"
    else:
        steps = f"{counted(profile.step.count, 'step')} timed"
        steps += f" (1 in {profile._every:,})" if profile._every > 1 else ""
        steps += f", {counted(profile.warmup, 'warm-up step')} left out"
        steps += f" ({duration(profile._warmup_seconds)})" if profile.warmup else ""
    median = f"Median step {duration(profile.step.median)}"
    return [f"{profile.model}: {', '.join(facts)}", f"{median}; {steps}"]


def row_sentence(row: Row) -> str:
    """One row on its own."""
    times = [
        f"{each} {duration(timing.median)}" + (f" ±{wide:.0%}" if (wide := spread(timing)) else "")
        for each in PASSES
        if (timing := getattr(row, each))
    ]
    if row._both:
        times.append(f"medians of {counted(row._both.count, 'step')}")
    parts = [", ".join(times), row.note]
    return printable(f"{row.path} ({row.type}): {'; '.join(filter(None, parts))}")


def callbacks(profile: Profile) -> str | None:
    parts = [
        f"{duration(timing.median)} {each}"
        for timing, each in ((profile.callbacks, "a step"), (profile._epoch_callbacks, "an epoch"))
        if timing
    ]
    waiting = " on the host, any wait for the GPU included" if profile.step_host else ""
    return f"Between steps, callbacks take {' and '.join(parts)}{waiting}." if parts else None


def _delay_by_callbacks(profile: Profile) -> float:
    """Callbacks cost nothing while a GPU is still working off the step."""
    backlog = profile.step.median - profile.step_host.median if profile.step_host else 0.0
    return max(profile.callbacks.median - max(backlog, 0.0), 0.0) if profile.callbacks else 0.0


def overhead(profile: Profile) -> str:
    if profile.execution == "fhe":
        bootstraps = counted(profile.bootstraps or 0, "bootstrap")
        return (
            f"A step is one run of the circuit, with {bootstraps}. "
            "Outside layers is the time to load it with its keys, and any code between modules."
        )
    if profile.overhead is not None:
        return f"A timed step takes {profile.overhead:.2f}× as long as an untimed one."
    if profile._every == 1:
        return "To measure what timing itself costs, instrument with every=10."
    return "The cost of timing is not known: no step has run untouched beside the timed ones."


def warnings(profile: Profile) -> list[str]:
    return [*_distortion(profile), *_launch_bound(profile), *_stalls(profile), *profile.notes]


def _distortion(profile: Profile) -> Iterator[str]:
    if profile.overhead is not None and profile._overhead_laps >= _LEAST_MEASURED:
        change = profile.overhead - 1
        if abs(change) > _TOLERATED_OVERHEAD:
            yield (
                f"Timed steps are {abs(change):.0%} {'slower' if change > 0 else 'faster'} than "
                "untimed ones, so the rows differ from what the layers cost when they are fused "
                "and overlap. depth= or only= keeps the rest of the model as it was."
            )


def clocks(profile: Profile) -> str | None:
    if not profile.step_host:
        return None
    mixed = any(row.clock != profile.clock for row in profile.layers)
    return (
        "They come from CUDA events on the GPU. Host is the CPU's time to queue the work"
        f"{'; a row without it is timed on the CPU' if mixed else ''}."
    )


def _launch_bound(profile: Profile) -> Iterator[str]:
    """A host that is as slow as the GPU may only be held up by a full queue. Then it is ahead."""
    host, lead = profile.step_host, profile._lead
    if host and lead and host.median > 0.9 * profile.step.median and lead.median < _LEAST_LEAD:
        yield (
            "The GPU keeps up with the host, so most rows show how long their work takes to "
            "launch, not to run. Try a larger batch"
            f"{'' if profile.execution == 'xla' else ', or in Keras jit_compile=True'}."
        )


def _stalls(profile: Profile) -> Iterator[str]:
    """Medians hide a rare long wait, so say when such waits make up much of the run."""
    step, between = profile.step, None if profile.step_host else profile.callbacks
    parts = [(f"the layer {row.path}", row._both_self) for row in profile.layers]
    parts += [(_PARTS[phase], timing) for phase, timing in profile._outside.items() if phase]
    parts.append(("callbacks", between))
    median = step.median + (between.median if between else 0)
    mean = step.mean + (between.mean if between else 0)
    if mean > _STALL * median:
        excess = {name: (t.mean - t.median) * t.count for name, t in parts if t}
        worst = max(excess, key=excess.__getitem__)
        yield (
            f"Some steps stall: the mean is {duration(mean)}, against a median of "
            f"{duration(median)}. The largest part of that is in {worst}."
        )


def verdict(profile: Profile) -> str | None:
    """Name the slowest layer and pass, after any phase that outweighs every layer."""
    lines = own_lines(profile)
    heaviest_layer = max((line.weight() for _, line in lines), default=0.0)
    others = [(_PARTS[phase], Cost.of(t)) for phase, t in profile._outside.items() if phase]
    if delay := _delay_by_callbacks(profile):
        others.append(("callbacks", Cost(delay, delay * profile.step.count)))
    name, cost = max(
        ((name, cost) for name, cost in others if cost),
        key=lambda other: other[1].weight,
        default=("", Cost(0.0, 0.0)),
    )
    layer = _slowest_layer(profile, lines)
    if cost.weight <= heaviest_layer:
        return layer and f"Slowest: {layer}."
    outside = "on top of the step" if name == "callbacks" else None
    sentence = f"Slowest: {name}, at {_amount(cost, profile, outside)}"
    return f"{sentence}, more than any layer. Of the layers, {layer}." if layer else f"{sentence}."


def _slowest_layer(profile: Profile, lines: Sequence[tuple[Row, Line]]) -> str | None:
    """Time in a child counts for the child alone."""
    passes = [
        (row, each, cost) for row, line in lines for each in PASSES if (cost := getattr(line, each))
    ]
    if not passes:
        return None
    row, slow_pass, cost = max(passes, key=lambda candidate: candidate[2].weight)
    has_children = children_of(profile.layers)[row.path]
    without = ", not counting the layers in it" if has_children else ""
    return f"the {slow_pass} pass of {row.path} ({row.type}){without}, at {_amount(cost, profile)}"


def _amount(cost: Cost, profile: Profile, relation: str | None = None) -> str:
    part = percent(share(cost.weight, profile))
    return f"{duration(cost.median)}, {part} {relation or 'of the step'}"
