"""PyTorch's own kernels, for measuring a device's roofline."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import torch

from layerclock._analysis.machine import processor
from layerclock._frameworks.out_of_memory import is_out_of_memory
from layerclock._frameworks.torch import private_torch
from layerclock._model.records import Execution
from layerclock._runtime.roofline import Trial

_STREAMED = 2**26  # the least bytes in a run, so that waiting for a GPU is a small part of it
_LAUNCHES = 200


class TorchProbe:
    def __init__(self, gpu: int | None) -> None:
        self._device = torch.device("cpu") if gpu is None else torch.device("cuda", gpu)
        self.device = processor() if gpu is None else str(torch.cuda.get_device_name(gpu))
        threads = f"{torch.get_num_threads()} threads, " * (gpu is None)
        self.setup = f"PyTorch {torch.__version__}, {threads}{_precision(gpu is not None)}"

    def products(self, dtype: str, side: int) -> Iterator[Trial]:
        """A device may have a product in a data type, and no convolution."""
        if not isinstance(kind := getattr(torch, dtype, None), torch.dtype):
            return
        factor = 8 if kind.is_complex else 2
        for make in (self._product, self._convolution):
            with suppress(NotImplementedError, _NoKernelError):
                multiply_adds, run = make(kind, side)
                yield Trial(factor * multiply_adds, self._tried(run))

    def stream(self, working_set: int) -> Trial:
        source = self._values(torch.float32, working_set // 8)
        target, repeats = torch.empty_like(source), max(_STREAMED // working_set, 1)

        def run() -> None:
            for _ in range(repeats):
                torch.neg(source, out=target)

        return Trial(working_set * repeats, self._waiting(run))

    def launches(self, execution: Execution) -> Trial:
        first = self._values(torch.float32, 1)

        def run() -> None:
            value = first
            for _ in range(_LAUNCHES):
                value = value.neg()

        return Trial(_LAUNCHES, self._waiting(run))

    def _product(self, dtype: Any, side: int) -> tuple[int, Callable[[], object]]:
        left, right = self._values(dtype, side, side), self._values(dtype, side, side).t()
        multiply = private_torch.product_for(dtype, self._device)
        return side**3, lambda: multiply(left, right)

    def _convolution(self, dtype: Any, side: int) -> tuple[int, Callable[[], object]]:
        channels, size = min(side // 4, 256), 32
        each = 9 * channels**2 * size**2
        batch = max(side**3 // each, 1)
        images = self._values(dtype, batch, size, size, channels).permute(0, 3, 1, 2)
        weight = self._values(dtype, channels, 3, 3, channels).permute(0, 3, 1, 2)
        return batch * each, lambda: torch.nn.functional.conv2d(images, weight, padding=1)

    def _values(self, dtype: Any, *shape: int) -> Any:
        """Not random, which would change the user's generator. Equal ones let a GPU run faster."""
        values = torch.arange(math.prod(shape), dtype=torch.float32, device=self._device)
        return values.sin_().to(dtype).view(shape)

    def _tried(self, run: Callable[[], object]) -> Callable[[], None]:
        waiting = self._waiting(run)
        try:
            waiting()
        except RuntimeError as error:
            if is_out_of_memory(error):  # a peak of 0 would be kept in the cache
                raise
            raise _NoKernelError from error
        return waiting

    def _waiting(self, run: Callable[[], object]) -> Callable[[], None]:
        def run_and_wait() -> None:
            with torch.autocast(self._device.type, enabled=False):
                run()
            if self._device.type == "cuda":
                torch.cuda.synchronize(self._device)

        return run_and_wait


class _NoKernelError(Exception):
    pass


def _precision(on_gpu: bool) -> str:
    """What float32 may be rounded to. Its older getters raise once the newer setters are used."""
    backends = torch.backends
    if not hasattr(backends, "fp32_precision"):
        return f"{torch.get_float32_matmul_precision()}, {on_gpu and backends.cudnn.allow_tf32}"
    if on_gpu:
        return f"{backends.cuda.matmul.fp32_precision}, {backends.cudnn.conv.fp32_precision}"
    return f"{backends.mkldnn.matmul.fp32_precision}, {backends.mkldnn.conv.fp32_precision}"
