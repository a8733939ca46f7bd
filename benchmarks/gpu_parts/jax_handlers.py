"""The XLA markers against planted costs, where there is no TensorFlow to run them.

`instrument` takes no JAX model, so this calls the handlers through JAX's FFI and reads the records.
"""

import ctypes
import os
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np

from gpu_parts import planted
from gpu_parts.check import Check
from layerclock import _core

COUNTS = {"first": 8, "second": 32, "third": 16}
MARKERS = 500


def register(on_gpu: bool) -> None:
    source = Path(__file__).parents[2] / "src/cpp/xla/xla_handler.cc"
    flags = ["-std=c++17", "-O1", "-w", "-shared", "-fPIC", f"-I{jax.ffi.include_dir()}"]
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/handlers.so"
        subprocess.run([os.environ.get("CXX", "c++"), *flags, source, "-o", library], check=True)
        handlers = ctypes.CDLL(library)
    handlers.layerclock_attach(ctypes.c_void_p(_core.API_ADDRESS))
    handler = handlers.layerclock_mark_on_cuda if on_gpu else handlers.layerclock_mark_on_host
    platform = "CUDA" if on_gpu else "cpu"
    jax.ffi.register_ffi_target("layerclock_mark", jax.ffi.pycapsule(handler), platform)
    thread_id = jax.ffi.pycapsule(handlers.layerclock_thread_id_on_host)
    jax.ffi.register_ffi_target("layerclock_thread_id", thread_id, "cpu")


def mark(*operands: Any) -> Any:
    shapes = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in operands]
    call = jax.ffi.ffi_call(
        "layerclock_mark", shapes, has_side_effect=True, input_output_aliases={0: 0, 1: 1}
    )
    return call(*operands, stamps=np.zeros(3, np.int32))


@jax.jit
def marked(token: Any, x: Any, matrix: Any) -> Any:
    token, x = mark(token, x @ matrix)
    for count in COUNTS.values():
        token, x = mark(token, planted.multiply(x, matrix, count))
    return x


class Multiplier:
    def __init__(self, check: Check) -> None:
        self._operands = [jax.device_put(each) for each in planted.operands(check)]
        self._multiply = jax.jit(planted.multiply, static_argnums=2)
        self._last = self._operands[0]

    def multiply(self, products: int) -> None:
        self._last = self._multiply(*self._operands, products)

    def step(self) -> None:
        self._last = marked(np.int32(1), *self._operands)

    def wait(self) -> None:
        self._last.block_until_ready()


def set_up(check: Check) -> bool:
    """Return whether it runs on a GPU."""
    on_gpu = jax.default_backend() == "gpu"
    check.runs_on(f"JAX {jax.__version__}", jax.devices()[0].device_kind if on_gpu else None)
    jax.config.update("jax_default_matmul_precision", "float32")  # as in PyTorch's part
    register(on_gpu)
    return on_gpu


def run(check: Check) -> None:
    on_gpu = set_up(check)
    multiplier, start = Multiplier(check), _core.position()
    product = planted.product_seconds(check, multiplier, share=0.4)
    multiplier.wait()
    records = _core.harvest(start)[0]
    if len(records) == 0 or records["fault"].any() or on_gpu != records["stream"].all():
        check.save("XLA", {}, f"the markers did not all get a time: {_core.read(start)[0][:8]}")
        return
    times = records["device_time" if on_gpu else "time"].reshape(-1, len(COUNTS) + 1)[1:]
    products = np.median(np.diff(times), axis=0) / 1e9 / product
    figures = zip(COUNTS.values(), products.tolist(), strict=True)
    planted.judge(check, "XLA", dict(zip(COUNTS, figures, strict=True)))
    _marker_cost(check, multiplier, int(records["stream"][0]))


def _marker_cost(check: Check, multiplier: Multiplier, stream: int) -> None:
    """Behind enough work that all the markers are queued before the first one runs."""
    for _ in range(2):  # the first turn makes the CUDA events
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
