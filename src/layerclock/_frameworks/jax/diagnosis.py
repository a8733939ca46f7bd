"""What `layerclock doctor` says of JAX."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack

import jax
import jax.numpy as jnp

from layerclock._frameworks.diagnosing import self_test_line, untimed_layer
from layerclock._frameworks.jax import handlers, queue
from layerclock._frameworks.jax.single_layer.bench import LayerBench, Pure
from layerclock._frameworks.keras import self_test
from layerclock._frameworks.protocol import Framework
from layerclock._microbench.runner import Settings

_STEPS = 3


def lines(framework: Framework) -> Iterator[tuple[str, str]]:
    for gpu in (each for each in jax.local_devices() if each.platform == "gpu"):
        yield f"GPU:{handlers.ordinal_of(gpu)}", f"{gpu.device_kind}, timed by CUDA events"
    yield "Markers", f"for JAX {jax.__version__}: {handlers.obtain()}"
    yield self_test_line(f"JAX on {queue.default_device().platform}", _failure)
    if self_test.runs_on("jax"):
        yield from self_test.lines(framework, "keras", ("xla",))


def _failure() -> str | None:
    dense = Pure(lambda weights, _, x: jnp.tanh(x @ weights), jnp.eye(64), None)
    settings = Settings(None, "xla", training=True, dtype=None, input_gradient=True)
    with ExitStack() as undo:
        bench = LayerBench(undo, dense, "dense", dense, jnp.ones((64, 64)), settings)
        for _ in range(_STEPS):
            bench.step()
        return untimed_layer(bench.profile(), _STEPS)
