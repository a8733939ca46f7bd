"""Follow the calls of modules and optimizers.

The hook sits on the class. A hook on a module would be pickled with it, and would switch off
PyTorch's fast paths.
"""

from __future__ import annotations

import functools
import weakref
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from layerclock._frameworks.patching import Function, replace
from layerclock._frameworks.torch import anatomy, private_torch, tensors, worker_threads
from layerclock._frameworks.torch.node_owners import NodeOwners
from layerclock._frameworks.torch.private_torch import compiler_is_watching, is_tracing
from layerclock._frameworks.torch.session import COMPILED, TorchSession, sessions
from layerclock._frameworks.torch.tracker import thread
from layerclock._model.records import Mode
from layerclock._runtime.open_scope import OpenScope
from layerclock._runtime.scopes import Kind, Scope


def install(undo: ExitStack) -> None:
    original = vars(torch.nn.Module)["__call__"]

    def call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or compiler_is_watching() or is_tracing():
            return original(module, *args, **kwargs)
        return _call(original, module, args, kwargs)

    private_torch.hide_from_compiler(call)
    replace(undo, torch.nn.Module, "__call__", functools.wraps(original)(call))
    undo.enter_context(register_optimizer_step_pre_hook(_before_optimizer))
    undo.enter_context(register_optimizer_step_post_hook(_after_optimizer))
    undo.callback(setattr, thread, "node_owners", NodeOwners())


def _call(original: Function, module: Any, args: Any, kwargs: Any) -> Any:
    if id(module) in sessions:
        return _call_model(sessions[id(module)], original, module, args, kwargs)
    tracker = thread.tracker
    outer = tracker.positions
    if not outer and tracker.untimed:
        return original(module, *args, **kwargs)
    if (move := tracker.enter_known_layer(module)) is None:
        return _call_unknown(original, module, args, kwargs)
    try:
        output = original(module, *args, **kwargs)
        is_plain = type(output) is Tensor and output.is_cpu and not output.is_nested
        if not (is_plain and output.shape == move.attribution.caller.output_shape):  # type: ignore[union-attr]
            tracker.saw_output(module, output)
    finally:
        tracker.record(outer, move.leaving)
    return output


def _call_unknown(original: Function, module: Any, args: Any, kwargs: Any) -> Any:
    """A module that has not been called from here before, or that is no part of a model."""
    if (inner := private_torch.wrapped_by_compile(module)) is not None and id(inner) in sessions:
        return _call_compiled(sessions[id(inner)], original, module, args, kwargs)
    if isinstance(module, DistributedDataParallel) and (session := sessions.get(id(module.module))):
        session.waits_for_ranks = True
    if not (tracker := thread.tracker).positions:
        return worker_threads.call(original, module, args, kwargs)
    with ExitStack() as scopes:
        if isinstance(module, private_torch.Loss):
            scopes.enter_context(OpenScope(tracker, Scope(Kind.PHASE, phase="loss")))
        scopes.enter_context(OpenScope(tracker, _scope_of(module)))
        tracker.saw_output(module, output := original(module, *args, **kwargs))
    return output


def _call_model(
    session: TorchSession, original: Function, model: Any, args: Any, kwargs: Any
) -> Any:
    if anatomy.whole_because(model):
        session.complain(f"Calls after .compile() are not timed. {COMPILED}")
        return original(model, *args, **kwargs)
    session.calls += 1
    tracker, scope, batch = thread.tracker, _scope_of(model), tensors.batch_in((args, kwargs))
    tracker.last_model, scope.input_shape = scope.subject, tensors.shape_of(batch)
    mode: Mode = "train" if torch.is_grad_enabled() else "predict"
    with tracker.begin(scope, [session], mode, batch):
        tracker.saw_output(model, output := original(model, *args, **kwargs))
    return output


def _call_compiled(
    session: TorchSession, original: Function, module: Any, args: Any, kwargs: Any
) -> Any:
    """Under a stance that keeps it eager, the call does reach the model."""
    before = session.calls
    output = original(module, *args, **kwargs)
    if session.calls == before:
        session.complain(f"Calls through torch.compile are not timed. {COMPILED}")
    return output


def _scope_of(module: Any) -> Scope:
    """A checkpoint may recompute from within the gradient of any module that it holds."""
    recomputed = thread.tracker.in_backward
    return Scope(Kind.LAYER, weakref.ref(module), recomputed=recomputed, on_demand=recomputed)


def _before_optimizer(*_: Any) -> None:
    """An optimizer that raises is never heard of again, so some scope must close around it."""
    is_eager = not (is_compiling() or compiler_is_watching())
    if is_eager and thread.tracker.positions and thread.tracker.open_scopes:
        OpenScope(thread.tracker, Scope(Kind.PHASE, phase="optimizer", name="step"))


def _after_optimizer(*_: Any) -> None:
    if not (is_compiling() or compiler_is_watching()):
        for last in thread.tracker.open_scopes[-1:]:
            if (last.scope.phase, last.scope.name) == ("optimizer", "step"):
                last.close()
