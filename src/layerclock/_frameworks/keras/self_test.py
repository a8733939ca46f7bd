"""Train a tiny model with one costly layer, and see that it is found and nothing changes."""

from __future__ import annotations

import importlib
import json
import os
import sys
from collections.abc import Iterable, Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from layerclock._errors import LayerclockError, gist
from layerclock._export.tables.prose import EXECUTION_NAMES
from layerclock._frameworks.diagnosing import self_test_line
from layerclock._frameworks.keras.executions import compile_options
from layerclock._frameworks.protocol import FAILED, Framework
from layerclock._frameworks.versions import check_keras, keras_caveats
from layerclock._model.profile import Profile
from layerclock._model.records import Execution
from layerclock._runtime.selection import Selection

_STEPS = 6
_PATHS = ["light", "heavy", "narrow"]


def lines(
    framework: Framework, name: str, executions: Iterable[Execution]
) -> Iterator[tuple[str, str]]:
    """What `layerclock doctor` says of `keras` or `tf_keras`, which runs on this framework."""
    try:
        check_keras(library := importlib.import_module(name))
        framework.find_libraries()
    except (ImportError, AttributeError, LayerclockError) as error:
        yield name, FAILED + gist(error)
        return
    yield from (("Note", caveat) for caveat in keras_caveats(library))
    for execution in executions:
        title = f"{name}, {EXECUTION_NAMES[execution]}"
        yield self_test_line(title, partial(failure, framework, library, execution))


def runs_on(backend: str) -> bool:
    """Whether Keras 3 is installed and set to that backend. It is not imported unless it is."""
    if "keras" in sys.modules:
        return bool(sys.modules["keras"].backend.backend() == backend)
    return find_spec("keras") is not None and _configured_backend() == backend


def _configured_backend() -> str:
    """Importing Keras to ask it would fail where that backend is missing."""
    home = Path(os.environ.get("KERAS_HOME") or os.path.expanduser("~/.keras"))
    try:
        saved = json.loads((home / "keras.json").read_text())["backend"]
    except (OSError, ValueError, KeyError, TypeError):
        saved = "tensorflow"
    return os.environ.get("KERAS_BACKEND") or str(saved)


def failure(framework: Framework, library: Any, execution: Execution) -> str | None:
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


def _model(library: Any, execution: Execution) -> Any:
    dense = library.layers.Dense
    heavy = library.Sequential([dense(1024, "tanh") for _ in range(3)], name="heavy")
    stack = [dense(8, name="light"), heavy, dense(8, name="narrow")]
    model = library.Sequential([library.Input((8,)), *stack])
    model.compile("sgd", "mse", **compile_options(library, execution))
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
