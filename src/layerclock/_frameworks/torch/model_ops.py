"""`layerclock.ops`, from the events of `torch.profiler`."""

from __future__ import annotations

import time
from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.profiler import profile, record_function

from layerclock._analysis.op_times import OpRun
from layerclock._frameworks import op_listing
from layerclock._frameworks.keras.library import libraries
from layerclock._frameworks.torch import trial_updates
from layerclock._frameworks.torch.isolated_run import IsolatedRun, call, stand_in_loss
from layerclock._frameworks.torch.keras import model_loss
from layerclock._model.ops import Ops
from layerclock._model.records import Execution

_SYNC, _SYNCS = "layerclock::clock", 5
_STAND_IN = "The loss is a stand-in, a mean square, as the model returns no loss of its own."


def ops(model: Any, x: Any, y: Any, layer: Any, training: bool, execution: Execution | None) -> Ops:
    if execution not in (None, "eager"):
        raise ValueError(f"PyTorch is timed in eager mode, not {execution!r}. Leave execution out.")
    notes: dict[str, None] = {}
    if library := libraries.of(model):
        loss = model_loss.loss_of(library, model, x, y, training, notes)
    else:
        loss = _loss_of(model, x, training, notes)
    with ExitStack() as undo:
        run = IsolatedRun(undo, model, loss, training)
        if training and layer == "optimizer":
            run.update = (
                model_loss.update_of(library, model)
                if library and getattr(model, "optimizer", None)
                else trial_updates.update_of(model, notes)
            )
        wanted = op_listing.warm_up(run, layer)
        runs = _trace(run.step)
        found = run.profile()
        return op_listing.listed(replace(found, notes=(*found.notes, *notes)), runs, run, wanted)


def _loss_of(model: Any, x: Any, training: bool, notes: dict[str, None]) -> Callable[[], Any]:
    """A module has no compiled loss, so labels count only if they are among its inputs."""
    inputs = torch.as_tensor(x) if isinstance(x, np.ndarray) else x

    def loss() -> Any:
        outputs = call(model, inputs)
        if isinstance(own := getattr(outputs, "loss", None), torch.Tensor):
            return own.mean()
        notes.update({_STAND_IN: None} if training else {})
        return stand_in_loss(outputs)

    return loss


def _trace(step: Callable[[], None]) -> list[OpRun]:
    """The profiler has a clock of its own, so each step is preceded by readings of both."""
    readings = []
    with profile() as trace:
        for _ in range(op_listing.STEPS):
            for _ in range(_SYNCS):
                with record_function(_SYNC):
                    readings.append(time.monotonic_ns())
            step()
    events = [each for each in trace.events() if each.device_type == torch.autograd.DeviceType.CPU]
    spans = sorted(_span(each) for each in events if each.name == _SYNC)
    syncs = [
        (end - start, start, at - (start + end) // 2)
        for (start, end), at in zip(spans, readings, strict=True)
    ]
    best = [min(syncs[i : i + _SYNCS]) for i in range(0, len(syncs), _SYNCS)]
    starts = [start for _, start, _ in best]
    offsets = [offset for *_, offset in best]
    found = [
        (event, offsets[max(bisect_right(starts, _span(event)[0]) - 1, 0)])
        for event in filter(_is_outermost_op, events)
    ]
    return list(_kernel_runs(found)) or [
        OpRun(event.name, event.name, _span(event)[0] + offset, _span(event)[1] + offset)
        for event, offset in found
    ]


def _span(event: Any) -> tuple[int, int]:
    return round(event.time_range.start * 1000), round(event.time_range.end * 1000)


def _is_op(event: Any) -> bool:
    return "::" in event.name and not event.name.startswith(
        ("autograd::", "torch::", "layerclock::")
    )


def _is_outermost_op(event: Any) -> bool:
    parent = event.cpu_parent
    while parent is not None and not _is_op(parent):
        parent = parent.cpu_parent
    return _is_op(event) and parent is None


def _kernel_runs(found: list[tuple[Any, int]]) -> Iterator[OpRun]:
    """On a GPU. A kernel goes by its op's time, and only its length counts: they lie end to end."""
    end = 0
    for event, offset in found:
        for kernel in _kernels_of(event):
            start, end = end, end + round(kernel.duration * 1000)
            yield OpRun(
                kernel.name, event.name, start, end, launched=sum(_span(event)) // 2 + offset
            )


def _kernels_of(event: Any) -> Iterator[Any]:
    yield from event.kernels
    for child in event.cpu_children:
        yield from _kernels_of(child)
