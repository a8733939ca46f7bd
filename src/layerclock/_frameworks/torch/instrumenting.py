"""Start the recording of a model, and put the hooks in place."""

from __future__ import annotations

from typing import Any

from layerclock import _core
from layerclock._errors import LayerclockError
from layerclock._frameworks.concrete import hooks as concrete_hooks
from layerclock._frameworks.torch import (
    anatomy,
    backward,
    gpus,
    hooks,
    node_observer,
    optimizers,
    phases,
)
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
    session = TorchSession(model, selection)
    session.check_patterns()
    node_observer.is_available()  # any compiling comes now, and not in the first step
    return session


def install_hooks() -> None:
    _core.forget_calls()  # another model may call the new one
    for each in (hooks, backward, optimizers, concrete_hooks):
        sessions.install(each.install)
    phases.hook_libraries()
