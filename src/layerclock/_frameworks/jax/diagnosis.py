"""What `layerclock doctor` says of JAX."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack

import jax
import jax.numpy as jnp

from layerclock._errors import gist
from layerclock._frameworks.jax import handlers, queue
from layerclock._frameworks.jax.single_layer.bench import LayerBench, Pure
from layerclock._frameworks.keras import self_test
from layerclock._frameworks.protocol import FAILED, Framework
from layerclock._microbench.runner import Settings

_STEPS = 3


def lines(framework: Framework) -> Iterator[tuple[str, str]]:
    for gpu in (each for each in jax.local_devices() if each.platform == "gpu"):
        yield f"GPU:{handlers.ordinal_of(gpu)}", f"{gpu.device_kind}, timed by CUDA events"
    yield "Markers", f"for JAX {jax.__version__}: {handlers.obtain()}"
    try:
        fault = _failure()
    except Exception as error:
        fault = gist(error)
    title = f"JAX on {queue.default_device().platform}"
    yield "Self-test", f"{FAILED}{title}: {fault}" if fault else f"passed: {title}"
    if self_test.runs_on("jax"):
        yield from self_test.lines(framework, "keras", ("xla",))


def _failure() -> str | None:
    dense = Pure(lambda weights, _, x: jnp.tanh(x @ weights), jnp.eye(64), None)
    settings = Settings(None, "xla", training=True, dtype=None, input_gradient=True)
    with ExitStack() as undo:
        bench = LayerBench(undo, dense, "dense", dense, jnp.ones((64, 64)), settings)
        for _ in range(_STEPS):
            bench.step()
        profile = bench.profile()
    row = profile["dense"]
    if not all(each and each.count == _STEPS for each in (row.forward, row.backward)):
        return f"a layer was not timed in every step. {' '.join(profile.notes)}"
    return None
