"""Start the recording of a model, and put the hooks in place."""

from __future__ import annotations

from typing import Any

from layerclock import _core
from layerclock._errors import LayerclockError
from layerclock._frameworks.concrete import hooks as concrete_hooks
from layerclock._frameworks.keras.library import libraries
from layerclock._frameworks.torch import (
    anatomy,
    backward,
    gpus,
    hooks,
    node_observer,
    optimizers,
    phases,
)
from layerclock._frameworks.torch.keras import layer_hooks, phase_hooks, step_hooks
from layerclock._frameworks.torch.keras.session import TorchKerasSession
from layerclock._frameworks.torch.session import TorchSession, sessions
from layerclock._runtime.selection import Selection

_REMEDIES = {
    "TorchScript": "Time the module as it was before torch.jit.",
    "DataParallel": "Time its .module on one GPU, or use DistributedDataParallel.",
}


def new_session(model: Any, selection: Selection) -> TorchSession:
    if cause := anatomy.whole_because(model):
        raise LayerclockError(f"This model runs under {cause}. {_REMEDIES[cause]}")
    gpus.home_of(model)
    session = (TorchKerasSession if libraries.of(model) else TorchSession)(model, selection)
    session.check_patterns()
    node_observer.is_available()  # any compiling comes now, and not in the first step
    return session


def install_hooks() -> None:
    _core.forget_calls()  # another model may call the new one
    for each in (hooks, backward, optimizers, concrete_hooks):
        sessions.install(each.install)
    for library in libraries.on("torch"):
        for part in (layer_hooks, phase_hooks, step_hooks):
            sessions.install(part.install, library)
    phases.hook_libraries()
