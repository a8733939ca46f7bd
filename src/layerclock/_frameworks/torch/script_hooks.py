"""For `layerclock run`: see a script start to use a PyTorch model.

This runs while PyTorch is still being imported, so it loads nothing until a module is called.
"""

from __future__ import annotations

import functools
import sys
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from layerclock._frameworks.patching import Function, Patch, patch
from layerclock._frameworks.versions import keras_backend, keras_complaint

if TYPE_CHECKING:
    from layerclock._frameworks.script_watch import ScriptWatch


def follow(watch: ScriptWatch, torch: Any) -> None:
    """Its hook lasts for one call. From then on, that of the instrumented models sees all calls."""
    hook = Patch(undo := ExitStack(), torch.nn.Module, "__call__")

    @functools.wraps(hook.original)
    def call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or hook.is_buried or not _is_model(module):
            return hook.original(module, *args, **kwargs)
        undo.close()
        _follow_calls(watch)(_uncompiled(module))
        return torch.nn.Module.__call__(module, *args, **kwargs)

    def hand_over(model: Any) -> None:
        if isinstance(model, torch.nn.Module):
            undo.close()
            _follow_calls(watch)

    def stand_in(owner: type, original: Function, in_its_place: Function) -> Function | None:
        if not issubclass(owner, torch.nn.Module):
            return None
        from layerclock._frameworks.torch import private_torch

        return private_torch.stand_in(original, in_its_place)

    hook.apply(call)
    watch.before_instrumenting, watch.stand_in = hand_over, stand_in


def follow_lightning(watch: ScriptWatch, trainer: Any) -> None:
    """Its model is seldom called as a whole."""

    def run(trains: bool, original: Function, self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (model := args[0] if args else kwargs.get("model")) is not None:
            watch.notice(_uncompiled(model), trains, has_end=False)
        return original(self, *args, **kwargs)

    for method in ("fit", "validate", "test", "predict"):
        patch(ExitStack(), trainer.Trainer, method, functools.partial(run, method == "fit"))


def _uncompiled(model: Any) -> Any:
    from layerclock._frameworks.torch import private_torch

    return private_torch.uncompiled(model)


def _is_model(module: Any) -> bool:
    """A loss or a transform has no weights. Of Keras's layers, only an outermost `Model` is one."""
    keras: Any = sys.modules.get("keras")
    if hasattr(keras, "Model") and not keras_complaint(keras) and keras_backend(keras) == "torch":
        from layerclock._frameworks.torch.keras.private_keras import LIBRARY

        is_part = isinstance(module, LIBRARY.node_type) and not isinstance(module, keras.Model)
        if is_part or LIBRARY.is_in_call():
            return False
    return next(module.parameters(), None) is not None


@functools.cache
def _follow_calls(watch: ScriptWatch) -> Function:
    import torch

    from layerclock._frameworks.torch import private_torch
    from layerclock._frameworks.torch.session import TorchSession, sessions
    from layerclock._frameworks.torch.tracker import thread

    def notice(module: Any) -> None:
        tracker = thread.tracker
        if tracker.untimed or any(at.in_step for at in tracker.positions.values()):
            return
        if private_torch.is_in_backward_pass() or not _is_model(module):
            return
        if isinstance(module, torch.nn.parallel.DistributedDataParallel):
            module = _uncompiled(module.module)
        if id(module) not in sessions:
            holders = [each.model() for each in sessions.holding(module)]
            module = holders[0] if holders else module
        trains = torch.is_grad_enabled() and any(x.requires_grad for x in module.parameters())
        if not watch.is_trained(module):
            watch.notice(module, trains, has_end=False)

    TorchSession.on_outermost_call.append(notice)
    return notice
