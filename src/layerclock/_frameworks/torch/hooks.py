"""Follow the calls of modules.

The hook sits on the class. A hook on a module would be pickled with it, and would switch off
PyTorch's fast paths.
"""

from __future__ import annotations

import functools
import weakref
from contextlib import ExitStack, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn.parallel import DistributedDataParallel

from layerclock._frameworks.patching import Function, Patch
from layerclock._frameworks.torch import anatomy, private_torch, tensors, worker_threads
from layerclock._frameworks.torch.node_owners import NodeOwners
from layerclock._frameworks.torch.private_torch import compiler_is_watching, is_tracing
from layerclock._frameworks.torch.session import COMPILED, TorchSession, sessions
from layerclock._frameworks.torch.tracker import thread
from layerclock._model.records import Mode
from layerclock._runtime.open_scope import OpenScope
from layerclock._runtime.registry import guarded
from layerclock._runtime.scopes import Kind, Scope


def install(undo: ExitStack) -> None:
    hook = TorchSession.call_hook = Patch(undo, torch.nn.Module, "__call__")
    original = hook.original

    def call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or compiler_is_watching() or is_tracing() or hook.is_buried:
            return original(module, *args, **kwargs)
        return _call(original, module, args, kwargs)

    private_torch.hide_from_compiler(call)
    hook.apply(functools.wraps(original)(call))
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
            tracker.saw_output(module, output, args)
    finally:
        tracker.record(outer, move.leaving)
    return output


def _call_unknown(original: Function, module: Any, args: Any, kwargs: Any) -> Any:
    """A module that has not been called from here before, or that is no part of a model."""
    if (inner := private_torch.wrapped_by_compile(module)) is not None and id(inner) in sessions:
        return _call_compiled(sessions[id(inner)], original, module, args, kwargs)
    if isinstance(module, DistributedDataParallel) and (session := sessions.get(id(module.module))):
        session.waits_for_ranks = True
    tracker = thread.tracker
    if not tracker.positions and (owner := worker_threads.waiting_for(module)) is not None:
        return worker_threads.call(owner, original, module, args, kwargs)
    if holders := _holders_of(module):
        tracker.last_model = tracker.last_model if tracker.positions else holders[0].model
        inside = tracker.begin(
            _scope_of(module), holders, _mode(), tensors.batch_in((args, kwargs))
        )
    elif tracker.positions:
        inside = OpenScope(tracker, _scope_of(module))
    else:
        return original(module, *args, **kwargs)
    is_loss = isinstance(module, private_torch.Loss)
    with OpenScope(tracker, Scope(Kind.PHASE, phase="loss")) if is_loss else nullcontext(), inside:
        tracker.saw_output(module, output := original(module, *args, **kwargs), args)
    return output


@guarded
def _holders_of(module: Any) -> list[TorchSession]:
    """The models in which a step may begin with this call, as `generate` calls an encoder."""
    tracker = thread.tracker
    busy = [replica.session for replica, at in tracker.positions.items() if at.in_step]
    if len(busy) == len(sessions) or thread.in_handed_module:
        return []
    if private_torch.is_in_backward_pass() and not tracker.in_backward:  # of an untimed step
        return []
    holders = (each for each in sessions.holding(module) if each not in busy)
    return [each for each in holders if not anatomy.whole_because(each.model())]


def _mode() -> Mode:
    return "train" if torch.is_grad_enabled() else "predict"


def _call_model(
    session: TorchSession, original: Function, model: Any, args: Any, kwargs: Any
) -> Any:
    if anatomy.whole_because(model):
        session.complain(f"Calls after .compile() are not timed. {COMPILED}")
        return original(model, *args, **kwargs)
    session.calls += 1
    tracker, scope, batch = thread.tracker, _scope_of(model), tensors.batch_in((args, kwargs))
    tracker.last_model, scope.input_shape = scope.subject, tensors.shape_of(batch)
    starting = dict.fromkeys([session, *(_holders_of(model) or () if len(sessions) > 1 else ())])
    with tracker.begin(scope, starting, _mode(), batch):
        tracker.saw_output(model, output := original(model, *args, **kwargs), args)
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
