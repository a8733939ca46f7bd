"""Train a tiny model with one costly layer, and see that it is found and nothing changes."""

from __future__ import annotations

from typing import Any

import numpy as np

from layerclock._frameworks.protocol import Framework
from layerclock._model.profile import Profile
from layerclock._runtime.selection import Selection

_STEPS = 6
_PATHS = ["light", "heavy", "narrow"]


def failure(framework: Framework, library: Any, execution: str) -> str | None:
    """What went wrong, if anything."""
    batch = np.random.default_rng(0).normal(size=(256, 8)).astype("float32")
    plain, timed = (_model(library, execution) for _ in range(2))
    timed.set_weights(plain.get_weights())
    framework.instrument(timed, Selection())
    try:
        losses = [[m.train_on_batch(batch, batch) for _ in range(_STEPS)] for m in (plain, timed)]
        profile = framework.report(timed, None)
    finally:
        framework.remove(timed)
    if not np.allclose(losses[0], losses[1], rtol=1e-2):
        return f"the loss changed from {losses[0][-1]:g} to {losses[1][-1]:g}"
    return _fault_in(profile, execution)


def _model(library: Any, execution: str) -> Any:
    dense = library.layers.Dense
    heavy = library.Sequential([dense(1024, "tanh") for _ in range(3)], name="heavy")
    stack = [dense(8, name="light"), heavy, dense(8, name="narrow")]
    model = library.Sequential([library.Input((8,)), *stack])
    model.compile("sgd", "mse", jit_compile=execution == "xla")
    return model


def _fault_in(profile: Profile, execution: str) -> str | None:
    if profile.execution != execution:
        return f"it ran in {profile.execution} mode"
    if profile.step.count + profile.warmup != _STEPS or profile.dropped:
        return f"{profile.step.count} of {_STEPS} steps were timed. {' '.join(profile.notes)}"
    for name in ("forward", "backward"):
        timings = {path: getattr(profile[path], name) for path in _PATHS}
        if not all(timings.values()):
            return f"a layer has no {name} time. {' '.join(profile.notes)}"
        if (slowest := max(timings, key=lambda path: timings[path].min)) != "heavy":
            return f"the {name} time of the heavy layer went to {slowest!r}"
    return None if profile.phases.optimizer and profile.phases.loss else "a phase has no time"
