"""The two usual moves of a lone walker on the CPU, in as little Python as they can take.

Each kernel leaves the interpreter's caches cold, so every call that follows costs microseconds.
These write what `Walker` would, and leave all else to it.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from layerclock._core import write
from layerclock._frameworks.patching import Function
from layerclock._frameworks.torch.spots import Spot
from layerclock._frameworks.torch.trail import Mark
from layerclock._frameworks.torch.walker import Walker


def call_module(
    walker: Walker,
    outer: Spot,
    inner: Spot,
    original: Function,
    module: Any,
    args: Any,
    kwargs: Any,
) -> Any:
    """`enter` and `exit`, for a module that has been called from `outer` before."""
    trail = walker.session.own.trail
    output: Any = None
    walker.spot = inner
    trail.add(inner, walker.call, None)
    write(inner.entering, walker.thread_id)
    try:
        output = original(module, *args, **kwargs)
    finally:
        is_plain = type(output) is Tensor and output.is_cpu and not output.is_nested
        is_usual = is_plain and output.shape == inner.caller.output_shape  # type: ignore[union-attr]
        if is_usual and walker.spot is inner and walker.device is None:
            walker.spot = outer
            trail.add(outer, walker.call, None)
            write(outer.staying, walker.thread_id)
        else:
            walker.exit(outer, output)
    return output


def node_hook(walker: Walker, mark: Mark, otherwise: Function) -> Function:
    """`follow`, for a node that makes no others. The first node of each call needs `otherwise`."""
    spot, thread_id = mark.spot.mirrored(), walker.thread_id
    call, stamps = walker.call if walker.in_run else mark.call, spot.staying

    def hook(gradients: Any) -> None:
        if walker.spot is None or walker.call != call or walker.device is not None:
            otherwise(gradients)
        elif walker.spot is not spot:
            walker.spot = spot
            write(stamps, thread_id)

    return hook
