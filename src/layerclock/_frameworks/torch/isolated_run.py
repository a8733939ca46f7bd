"""Steps that layerclock runs itself, on a recording of their own, leaving no trace."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from itertools import chain
from typing import Any

import torch

from layerclock._analysis.collector import collector
from layerclock._errors import LayerclockError
from layerclock._frameworks.keras.library import libraries
from layerclock._frameworks.torch import anatomy, instrumenting, phases, private_torch
from layerclock._frameworks.torch.keras.restore_state import VariableBackup
from layerclock._frameworks.torch.session import sessions
from layerclock._frameworks.torch.tensors import tensors_in
from layerclock._frameworks.torch.tracker import thread
from layerclock._model.profile import Profile
from layerclock._model.records import Mode
from layerclock._runtime.open_scope import OpenScope
from layerclock._runtime.scopes import Kind, Scope
from layerclock._runtime.selection import Selection


class IsolatedRun:
    """Runs `loss()` and its backward pass as the steps of `model`. Closing `undo` restores it."""

    def __init__(
        self, undo: ExitStack, model: Any, loss: Callable[[], Any], training: bool
    ) -> None:
        if any(map(torch.nn.parameter.is_lazy, chain(model.parameters(), model.buffers()))):
            raise LayerclockError("This model has lazy modules. Call it once first, to build them.")
        if private_torch.is_compiled(model):
            raise LayerclockError(
                "This model runs under torch.compile, which only instrument() times. Pass the "
                "module as it was before."
            )
        self._model, self._loss = model, loss
        self.update: Callable[[], None] | None = None  # to follow the backward pass
        self._mode: Mode = "train" if training else "predict"
        self._weights = list(anatomy.weights_of(model))
        self.session = instrumenting.new_session(model, Selection())
        undo.callback(setattr, thread.tracker, "last_model", thread.tracker.last_model)
        undo.enter_context(sessions.isolating(self.session))
        instrumenting.install_hooks()
        undo.enter_context(restoring_random_state())
        undo.enter_context(_restoring_state(model))
        if libraries.on("torch"):
            VariableBackup(undo, self.session.tree.members())
        model.train(training)

    def step(self) -> None:
        for weight in self._weights:
            weight.grad = None
        tracker, root = thread.tracker, self.session.model
        run = tracker.begin(Scope(Kind.RUN, root, self._mode), [self.session])
        with (
            torch.set_grad_enabled(self._mode == "train"),
            run,
            OpenScope(tracker, Scope(Kind.STEP, root)),
        ):
            if (loss := self._loss()).requires_grad:
                loss.backward()
                if self.update:
                    self.update()
        if torch.cuda.is_initialized():
            collector.collect_all()  # or the host would queue steps without end

    def reset(self) -> None:
        self.session.clear()

    def profile(self) -> Profile:
        return self.session.report(self._mode)


@contextmanager
def restoring_random_state() -> Iterator[None]:
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    with torch.random.fork_rng(devices=gpus):
        yield


@contextmanager
def _restoring_state(model: Any) -> Iterator[None]:
    """Gradients, buffers such as running statistics, and each module's mode."""
    modes = [(module, module.training) for module in model.modules()]
    gradients = [(weight, weight.grad) for weight in anatomy.weights_of(model)]
    buffers = [
        (module, name, buffer, buffer.detach().clone())
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
    ]
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training
        for weight, gradient in gradients:
            weight.grad = gradient
        for module, name, buffer, values in buffers:
            setattr(module, name, buffer)
            buffer.data = values


def call(model: Any, inputs: Any) -> Any:
    """A dict holds keyword arguments, and a list or a tuple holds several."""
    if isinstance(inputs, Mapping):
        return model(**inputs)
    return model(*inputs) if isinstance(inputs, list | tuple) else model(inputs)


def stand_in_loss(outputs: Any) -> Any:
    floats = [each for each in tensors_in(outputs) if each.is_floating_point()]
    with phases.scope_for("loss") or nullcontext():
        return sum((each.float().square().mean() for each in floats), torch.zeros(()))
