"""Find the CUDA stream that a marker belongs on."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from itertools import chain
from typing import Any

import torch

from layerclock import _core
from layerclock._analysis.collector import collector
from layerclock._errors import LayerclockError
from layerclock._frameworks.torch.private_torch import number_of, raw_stream
from layerclock._runtime.streams import SharedStream


def gpu_of(value: Any) -> int | None:
    return value.get_device() if isinstance(value, torch.Tensor) and value.is_cuda else None


def gpu_that_made(outputs: Sequence[Any]) -> int | None:
    """That of the newest of a module's outputs, since others may be inputs that it hands on."""
    if len(outputs) > 1 and len({each.get_device() for each in outputs}) > 1:
        outputs = sorted(outputs, key=lambda t: -(number_of(t.grad_fn) or 0) if t.grad_fn else 1)
    return next((each.get_device() for each in outputs if each.is_cuda), None)


def home_of(model: Any, batch: Any = None) -> int | None:
    """The GPU on which a step starts, or None for the CPU."""
    weights = torch.nn.Module.named_parameters(model)  # a Keras layer's own would change it
    weight = next(chain((each for _, each in weights), model.buffers()), None)
    tensors = [each for each in (batch, weight) if isinstance(each, torch.Tensor)]
    for kind in (each.device.type for each in tensors):
        if kind not in ("cpu", "cuda", "meta") or (kind == "cuda" and torch.version.hip):
            raise LayerclockError(
                f"layerclock times CPUs and NVIDIA GPUs. On this {kind} device, the host's clock "
                "would show only when work is queued. Move the model to one of those."
            )
    return next((gpu for gpu in map(gpu_of, tensors) if gpu is not None), None)


def current_stream(device: int) -> SharedStream:
    return _stream(device, raw_stream(device))


@cache
def _stream(device: int, handle: int) -> SharedStream:
    with torch.cuda.device(device):  # the null stream is that of the thread's current context
        if not handle:
            torch.cuda.default_stream(device).query()  # which this call makes the device's
        stream = SharedStream(_core.stream_number(handle), handle)
    collector.stream_names[stream.number] = f"GPU:{device}"
    return stream
