"""JAX: rows against planted costs, whether the host still runs ahead, and what a marker costs."""

import equinox as eqx
import jax
import numpy as np
from jax_training import Costly, planted_step

import layerclock
from gpu_parts import planted
from gpu_parts.check import Check
from layerclock import _core
from layerclock._analysis.collector import collector

MARKERS = 500


def set_up(check: Check) -> None:
    on_gpu = jax.default_backend() == "gpu"
    check.runs_on(f"JAX {jax.__version__}", jax.devices()[0].device_kind if on_gpu else None)


class Multiplier:
    def __init__(self, check: Check) -> None:
        self._x, self._matrix = jax.device_put(planted.operands(check))
        self.model = eqx.nn.Sequential([Costly(self._matrix, x) for x in planted.PRODUCTS.values()])
        self._multiply = jax.jit(planted.multiply, static_argnums=2)
        self._step, self._last = jax.jit(planted_step), self._x

    def multiply(self, products: int) -> None:
        self._last = self._multiply(self._x, self._matrix, products)

    def step(self) -> None:
        self._last = self._step(self.model, self._x)

    def wait(self) -> None:
        jax.block_until_ready(self._last)


def run(check: Check) -> None:
    set_up(check)
    jax.config.update("jax_default_matmul_precision", "float32")  # as in PyTorch's part
    (multiplier := Multiplier(check)).step()
    untouched = planted.host_share(multiplier)
    model = layerclock.instrument(multiplier.model)
    truth = {f"layers/{n}": each for n, each in enumerate(planted.PRODUCTS.values())}
    planted.check_rows(check, "JAX", model, multiplier, truth, share=0.5)
    planted.check_waiting(check, "JAX", multiplier, untouched)
    _marker_cost(check, multiplier, next(iter(collector.stream_names), 0))
    layerclock.remove(model)


def _marker_cost(check: Check, multiplier: Multiplier, stream: int) -> None:
    """Behind enough work that all the markers are queued before the first one runs."""
    for _ in range(2):  # the first turn makes the CUDA events
        collector.collect_all()
        multiplier.multiply(116)
        start = _core.position()
        for _ in range(MARKERS):
            _core.write([0, 0, 0], 1, stream)
        multiplier.multiply(16)
        multiplier.wait()
        records = _core.harvest(start)[0]
    host, device = (
        float(np.ptp(records[clock])) / (MARKERS - 1) / 1e3 for clock in ("time", "device_time")
    )
    print(f"  a marker takes {host:.2f} µs on the host, from Python, {device:.2f} µs on the GPU")
    check.save("marker", {"host_microseconds": host, "gpu_microseconds": device})
