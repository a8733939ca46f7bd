"""XLA's kernels on one device, for its roofline."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import numpy as np

from layerclock._analysis.machine import processor
from layerclock._model.records import Execution
from layerclock._runtime.roofline import Trial

_STREAMED = 2**26  # the least bytes of a run, so that its dispatch is no part of the figure
_CHAIN = 200


class JaxProbe:
    def __init__(self, device: Any) -> None:
        self._device = device
        self.device: str = processor() if device.platform == "cpu" else device.device_kind
        precision, flags = jax.config.jax_default_matmul_precision, os.environ.get("XLA_FLAGS")
        self.setup = f"JAX {jax.__version__}, precision {precision}, flags {flags}"

    def products(self, dtype: str, side: int) -> Iterator[Trial]:
        square = self._ones((side, side), dtype)
        yield Trial(2 * side**3, _compiled(jax.numpy.matmul, square, square))
        channels, batch = side // 4, side // 256
        images = self._ones((batch, 24, 24, channels), dtype)
        kernel = self._ones((3, 3, channels, channels), dtype)
        convolve = partial(
            jax.lax.conv_general_dilated,
            window_strides=(1, 1),
            padding="VALID",
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
        )
        yield Trial(2 * batch * 22**2 * kernel.size, _compiled(convolve, images, kernel))

    def stream(self, working_set: int) -> Trial:
        passes, held = (
            max(_STREAMED // working_set, 1),
            [self._ones((working_set // 8,), "float32")],
        )
        negate = jax.jit(
            lambda x: jax.lax.fori_loop(0, passes, lambda _, each: -each, x), donate_argnums=0
        )
        return Trial(
            passes * working_set, lambda: held.append(negate(held.pop()).block_until_ready())
        )

    def launches(self, execution: Execution) -> Trial:
        def chain(x: Any) -> Any:
            for _ in range(_CHAIN):
                x = jax.lax.optimization_barrier(jax.numpy.sin(x))
            return x

        keeps_barriers = {"xla_disable_hlo_passes": "cse_barrier_expander"}
        options = keeps_barriers if self._device.platform == "cpu" else None
        return Trial(_CHAIN, _compiled(chain, self._ones((2,), "float32"), options=options))

    def _ones(self, shape: tuple[int, ...], dtype: str) -> Any:
        return jax.device_put(np.ones(shape, jax.numpy.dtype(dtype)), self._device)


def _compiled(
    function: Callable[..., Any], *operands: Any, options: dict[str, Any] | None = None
) -> Callable[[], object]:
    jitted = jax.jit(function, compiler_options=options)
    return lambda: jitted(*operands).block_until_ready()
