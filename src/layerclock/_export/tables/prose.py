"""The sentences above and below a table."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from layerclock._analysis.costs import Cost, is_estimate, p99, spread
from layerclock._export.text import ESTIMATE, counted, dimensions, duration, plus_minus, printable
from layerclock._model.profile import Profile, Row
from layerclock._model.records import PASSES

EXECUTION_NAMES = {
    "eager": "eager",
    "graph": "graph mode",
    "xla": "XLA",
    "fhe": "encrypted (FHE)",
    "inductor": "torch.compile",
}
_FUSING = ("xla", "inductor")
_STEP_KINDS = {
    "call": "A step here is one call of the model with any backward pass. To time the rest of your "
    "loop too, put its body in `with layerclock.step():`.",
    "train": "A step here runs from fetching its first batch to the optimizer's update.",
    "predict": "A step here is fetching a batch and calling the model on it.",
}
_MOST_NAMED = 3
_LEAST_FOR_TAIL = 5  # steps
_NOTABLE = 0.1  # of the run
_TOLERATED_OVERHEAD = 0.10
_LEAST_MEASURED = 3  # with fewer, one stall would raise the warning
_LEAST_LEAD = 100e-6  # seconds. With less queued than this, the GPU is waiting for the host.


def where(profile: Profile) -> str:
    return (
        profile.device if profile._worker is None else f"worker {profile._worker} {profile.device}"
    )


def header(profile: Profile) -> list[str]:
    execution = EXECUTION_NAMES[profile.execution]
    if profile.fused or profile.execution == "xla":
        execution += " (fused)" if profile.fused else " (not fused across layers)"
    facts = [profile.mode, execution, where(profile)]
    if profile.batch_shape is not None:
        facts.append(f"batch {dimensions(profile.batch_shape)}")
    if profile._only_warmup:
        steps = f"{counted(profile.step.count, 'step')}, all warm-up"
    else:
        steps = f"{counted(profile.step.count, 'step')} timed"
        steps += f" (1 in {profile._every:,})" if profile._every > 1 else ""
        steps += f", {counted(profile.warmup, 'warm-up step')} left out"
        steps += f" ({duration(profile._warmup_seconds)})" if profile.warmup else ""
    median = f"Median step {duration(profile.step.median)}{_tail(profile)}"
    return [f"{profile.model}: {', '.join(facts)}", f"{median}; {steps}"]


def _tail(profile: Profile) -> str:
    """Inference is judged by its slow calls too."""
    step = profile.step
    if profile.mode == "train" or profile._only_warmup or len(step.samples) < _LEAST_FOR_TAIL:
        return ""
    return f", p95 {duration(step.p95)}, p99 {duration(p99(step))}"


def step_kind(profile: Profile) -> str | None:
    return _STEP_KINDS.get(profile.mode if profile.step_kind == "loop" else profile.step_kind)


def row_sentence(row: Row) -> str:
    """One row on its own."""
    times = [
        f"{each} {ESTIMATE * is_estimate(timing)}{duration(timing.median)}"
        + (f" {plus_minus(wide)}" if (wide := spread(timing)) else "")
        for each in PASSES
        if (timing := getattr(row, each))
    ]
    if row._both:
        times.append(f"medians of {counted(row._both.count, 'step')}")
    parts = [", ".join(times), fused_with(row), row.note]
    return printable(f"{row.path} ({row.type}): {'; '.join(filter(None, parts))}")


def fused_with(row: Row) -> str | None:
    named, others = row.fused_with[:_MOST_NAMED], len(row.fused_with[_MOST_NAMED:])
    return (
        f"fused with {', '.join(named)}{f' and {others:,} more' * bool(others)}" if named else None
    )


def estimates(profile: Profile) -> str | None:
    timings = (getattr(row, name) for row in profile for name in (*PASSES, "_both_self"))
    if not any(map(is_estimate, (*timings, *profile._outside.values()))):
        return None
    return (
        f"{ESTIMATE} marks an estimate from kernels that layers share: one with a convolution or "
        "product is charged to that, and any other is split by bytes."
    )


def update_estimates(costs: Iterable[Cost | None]) -> str | None:
    if not any(cost and cost.is_estimate for cost in costs):
        return None
    return (
        f"{ESTIMATE} marks a layer's part of an optimizer that updates many at once, estimated "
        "from the size of its weights."
    )


def unowned(profile: Profile) -> str | None:
    if not (timing := profile._unowned):
        return None
    return f"Of other, {duration(timing.median)} is in kernels that have no sure owner."


def callbacks(profile: Profile) -> str | None:
    seconds = sum(each.total for each in (profile.callbacks, profile._epoch_callbacks) if each)
    if profile._run and not profile.step_host and seconds < _NOTABLE * profile._run.seconds:
        return None
    parts = [
        f"{duration(timing.median)} {each}"
        for timing, each in ((profile.callbacks, "a step"), (profile._epoch_callbacks, "an epoch"))
        if timing
    ]
    waiting = " on the host, any wait for the GPU included" if profile.step_host else ""
    return f"Between steps, callbacks take {' and '.join(parts)}{waiting}." if parts else None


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
    return [*_distortion(profile), *_launch_bound(profile), *profile.notes]


def _distortion(profile: Profile) -> Iterator[str]:
    if profile.overhead is not None and profile._overhead_laps >= _LEAST_MEASURED:
        change = profile.overhead - 1
        if abs(change) > _TOLERATED_OVERHEAD:
            yield (
                f"Timed steps are {abs(change):.0%} {'slower' if change > 0 else 'faster'} than "
                "untimed ones, so the rows differ from what the layers cost when they "
                f"{'' if profile.fused else 'are fused and '}overlap. depth= or only= keeps the "
                "rest of the model as it was."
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
            f"{'' if profile.execution in _FUSING else ', or in Keras jit_compile=True'}."
        )
