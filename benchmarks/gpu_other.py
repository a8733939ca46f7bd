"""The half of `gpu.py` for a machine without TensorFlow: the recorder under JAX and PyTorch."""

import ctypes
import os
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import numpy as np

COUNTS = {"first": 8, "second": 32, "third": 16}


def build(folder):
    """Needs scikit-build-core, pybind11, CMake and a compiler, but no network."""
    settings = ["LAYERCLOCK_TENSORFLOW=OFF"]
    if find_spec("jax"):
        import jax

        settings.append(f"LAYERCLOCK_XLA_HEADERS={jax.ffi.include_dir()}")
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-build-isolation", "--no-deps"]
    options = [f"--config-settings=cmake.define.{each}" for each in settings]
    subprocess.run([*pip, *options, "--target", folder, Path(__file__).parents[1]], check=True)
    sys.path.insert(0, folder)


def stretches(run, on_gpu):
    """The seconds between the markers that `run` writes."""
    from layerclock import _core

    start = _core.position()
    run()
    records = _core.harvest(start)[0]
    if (
        len(records) != len(COUNTS) + 1
        or records["fault"].any()
        or on_gpu != records["stream"].all()
    ):
        sys.exit(f"The markers did not all get a time:\n{_core.read(start)[0]}")
    return np.diff(records["device_time" if on_gpu else "time"]) / 1e9, int(records["stream"][0])


class JaxPath:
    counts = COUNTS

    def __init__(self, jax, side):
        from layerclock import _core

        self.name = f"JAX {jax.__version__}, {jax.devices()[0].device_kind}"
        self._on_gpu = jax.default_backend() == "gpu"
        handlers = ctypes.CDLL(Path(_core.__file__).with_name("libxla_handler.so"))
        handlers.layerclock_attach(ctypes.c_void_p(_core.API_ADDRESS))
        handler = getattr(handlers, f"layerclock_mark_on_{'cuda' if self._on_gpu else 'host'}")
        platform = "CUDA" if self._on_gpu else "cpu"
        jax.ffi.register_ffi_target("layerclock_mark", jax.ffi.pycapsule(handler), platform)

        def multiply(x, matrix, products):
            for _ in range(products):
                x = x @ matrix
            return x

        def mark(*operands):
            shapes = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in operands]
            call = jax.ffi.ffi_call(
                "layerclock_mark", shapes, has_side_effect=True, input_output_aliases={0: 0, 1: 1}
            )
            return call(*operands, stamps=np.zeros(3, np.int32))

        def marked(token, x, matrix):
            token, x = mark(token, x @ matrix)
            for count in COUNTS.values():
                token, x = mark(token, multiply(x, matrix, count))
            return x

        self._multiply, self._marked = jax.jit(multiply, static_argnums=2), jax.jit(marked)
        self._operands = [jax.device_put(each) for each in operands(side)]

    def multiply(self, products, wait):
        result = self._multiply(*self._operands, products)
        if wait:
            result.block_until_ready()

    def measure(self):
        seconds, self._stream = stretches(
            lambda: self._marked(np.int32(1), *self._operands).block_until_ready(), self._on_gpu
        )
        return seconds

    def stream(self):
        return self._stream


class TorchPath:
    counts = COUNTS

    def __init__(self, torch, side):
        from layerclock import _core

        self._on_gpu, self._core = torch.cuda.is_available(), _core
        device = "cuda" if self._on_gpu else "cpu"
        self.name = f"PyTorch {torch.__version__}, {device}"
        self._stream = 0
        if self._on_gpu:
            torch.cuda.set_stream(torch.cuda.Stream())
            self._stream = _core.stream_number(torch.cuda.current_stream().cuda_stream)
        self._x, self._matrix = (torch.from_numpy(each).to(device) for each in operands(side))

    def multiply(self, products, wait):
        x = self._x
        for _ in range(products):
            x = x @ self._matrix
        if wait:
            x[0, 0].item()

    def measure(self):
        def run():
            for count in (1, *COUNTS.values()):
                self.multiply(count, wait=False)
                self._core.write([0, 0, 0], 1, self._stream)
            self.multiply(1, wait=True)

        return stretches(run, self._on_gpu)[0]

    def stream(self):
        return self._stream


def operands(side):
    x, matrix = np.random.default_rng(0).normal(size=(2, side, side)).astype("float32")
    return x, matrix * np.float32(side**-0.5)


def paths(rehearse, side):
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # leave room for PyTorch
    with tempfile.TemporaryDirectory() as folder:
        build(folder)
        if find_spec("jax"):
            import jax

            if rehearse or jax.default_backend() == "gpu":
                yield JaxPath(jax, side)
        if find_spec("torch"):
            import torch

            if rehearse or torch.cuda.is_available():
                yield TorchPath(torch, side)
