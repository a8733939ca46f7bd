"""Follow the calls of modules.

The hook sits on the class. A hook on a module would be pickled with it, and would switch off
PyTorch's fast paths.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from typing import Any

import torch
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.nn.parallel import DistributedDataParallel

from layerclock import _core
from layerclock._frameworks.patching import Function, Patch
from layerclock._frameworks.torch import (
    anatomy,
    idle_layers,
    optimizers,
    phases,
    private_torch,
    tensors,
    worker_threads,
)
from layerclock._frameworks.torch.node_owners import Frame, Labels
from layerclock._frameworks.torch.private_torch import compiler_is_watching, is_tracing
from layerclock._frameworks.torch.session import TorchSession, key_of, sessions
from layerclock._frameworks.torch.tracker import thread
from layerclock._model.records import Mode, Signal
from layerclock._runtime.attribution import Attribution
from layerclock._runtime.open_scope import OpenScope
from layerclock._runtime.registry import guarded
from layerclock._runtime.scopes import Kind, Scope

_WHOLE = f"With PyTorch {torch.__version__}, a module under torch.compile is timed as a whole."


def install(undo: ExitStack) -> None:
    hook = TorchSession.call_hook = Patch(undo, torch.nn.Module, "__call__")
    original = hook.original

    def call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return original(module, *args, **kwargs)
        return call_natively(thread.capsule, module, args, kwargs)

    def call_in_python(module: Any, args: Any, kwargs: Any) -> Any:
        """A call that the cursor cannot repeat."""
        if isinstance(module, TorchSession.followed_elsewhere):
            return original(module, *args, **kwargs)
        if compiler_is_watching():  # Dynamo has left this call to Python, as at a graph break
            return private_torch.around(call_unseen, original, module, args, kwargs)
        return call_unseen(original, module, args, kwargs)

    def call_unseen(function: Function, module: Any, args: Any, kwargs: Any) -> Any:
        if is_compiling() or is_tracing() or hook.is_buried:
            return function(module, *args, **kwargs)
        return follow(function, module, args, kwargs)

    method = private_torch.CALL_METHOD if original is private_torch.stock_call() else None
    compiled = private_torch.COMPILED_ATTRIBUTE
    call_natively = repeating(original, method, compiled, call_in_python, leave)
    for each in (call, call_in_python):
        private_torch.hide_from_compiler(each)
    hook.apply(functools.wraps(original)(call))
    undo.callback(_forget_graphs)


def repeating(
    original: Function,
    method: str | None,
    compiled_attribute: str | None,
    call_in_python: Function,
    on_leaving: Function,
) -> Function:
    """A function of (cursor, module, args, kwargs). `src/cpp/torch/module_calls.h` has the rest."""
    return _core.module_call(
        original,
        method,
        compiled_attribute,
        private_torch.CHILDREN_ATTRIBUTE,
        torch.Tensor,
        private_torch.next_node_number,
        private_torch.raw_stream,
        compiler_is_watching,
        call_in_python,
        on_leaving,
    )


def _forget_graphs() -> None:
    Labels.exist = False
    thread.tracker.forget_all_moves()


def leave(module: Any, args: Any, output: Any, frame: Frame, outer: Attribution) -> None:
    """A call that the cursor began has raised, or has had another result than before."""
    if output is not None:
        thread.tracker.saw_output(module, output, args)
    thread.tracker.move_to(frame.at(outer))


def follow(original: Function, module: Any, args: Any, kwargs: Any) -> Any:
    if module is thread.wrapped:
        thread.wrapped = None
        return original(module, *args, **kwargs)
    if private_torch.is_compiled(module):
        original = functools.partial(_call_compiled, original, module)
        module = private_torch.uncompiled(module)
    for notice in TorchSession.on_outermost_call:
        notice(module)
    if id(module) in sessions:
        return _call_model(sessions[id(module)], original, module, args, kwargs)
    if thread.tracker.untimed and not thread.tracker.positions:
        return original(module, *args, **kwargs)
    return _call_unknown(original, module, args, kwargs)


def _call_compiled(
    original: Function, wrapper: Any, module: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """The call of what `torch.compile` returns counts as that of its module, which may follow."""
    outer, graphs = thread.wrapped, private_torch.graphs_compiled()
    try:
        thread.wrapped = None if wrapper is module else module
        output = original(wrapper, *args, **kwargs)
    finally:
        thread.wrapped = outer
    if not TorchSession.sees_graphs:
        _note_timed_whole(private_torch.graphs_compiled() > graphs)
    return output


@guarded
def _note_timed_whole(has_compiled: bool) -> None:
    thread.tracker.note_compiled()
    for counter in thread.tracker.counters():
        counter.note_unlisted_code()
    for session in list(sessions.values()):
        if session.replicas[0] in thread.tracker.positions:
            session.compile_notes[_WHOLE] = None
        if has_compiled:
            session.journal.signal(Signal.WARM_UP)


def _call_unknown(original: Function, module: Any, args: Any, kwargs: Any) -> Any:
    """A module that has not been called from here before, or that is no part of a model."""
    if isinstance(module, DistributedDataParallel) and (
        session := sessions.get(key_of(module.module))
    ):
        session.waits_for_ranks = True
    tracker = thread.tracker
    if not tracker.positions and (owner := worker_threads.waiting_for(module)) is not None:
        return worker_threads.call(owner, original, module, args, kwargs)
    if holders := _holders_of(module):
        scope, batch = _scope_of(module), tensors.batch_in((args, kwargs))
        if not _is_recording():
            tracker.last_model = holders[0].model
        if _is_first_part(holders[0], module):
            scope.input_shape = tensors.shape_of(batch)
        inside = _begin_call(scope, holders, batch)
    elif _is_recording():
        inside = OpenScope(tracker, _scope_of(module))
    else:
        return original(module, *args, **kwargs)
    is_loss = isinstance(module, private_torch.Loss)
    before = idle_layers.state_of(args)
    with OpenScope(tracker, Scope(Kind.PHASE, phase="loss")) if is_loss else nullcontext(), inside:
        tracker.saw_output(module, output := original(module, *args, **kwargs), args, before)
    return output


def _is_recording() -> bool:
    """A module that the loop calls in one of its phases, such as a transform, is that phase's."""
    return any(not (at.owner and at.owner.in_own_loop) for at in thread.tracker.positions.values())


def _is_first_part(session: TorchSession, module: Any) -> bool:
    session.first_part = session.first_part or session.tree.node_of(module)
    return not session.calls and session.first_part is session.tree.node_of(module)


def _begin_call(scope: Scope, starting: Sequence[TorchSession], batch: Any) -> OpenScope:
    optimizers.close_abandoned()
    mode: Mode = "train" if torch.is_grad_enabled() else "predict"
    for session in starting:
        session.thread = threading.get_ident()
        if (
            not session.has_trained
            and mode == "train"
            and getattr(session.model(), "training", False)
        ):
            session.has_trained = True
            idle_layers.look_again(session.tree)
        if session.counter and scope.input_shape:
            session.counter.batch_shape = scope.input_shape
    return thread.tracker.begin(scope, starting, mode, batch)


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


def _call_model(
    session: TorchSession, original: Function, model: Any, args: Any, kwargs: Any
) -> Any:
    if not session.calls:
        phases.hook_libraries()
    session.calls += 1
    tracker, scope, batch = thread.tracker, _scope_of(model), tensors.batch_in((args, kwargs))
    tracker.last_model, scope.input_shape = scope.subject, tensors.shape_of(batch)
    starting = dict.fromkeys([session, *(_holders_of(model) or () if len(sessions) > 1 else ())])
    with _begin_call(scope, list(starting), batch):
        tracker.saw_output(model, output := original(model, *args, **kwargs), args)
    return output


def begin_compiled_call(session: Any, module: Any, batch: Any) -> OpenScope:
    """For a call of a model, or of a part of it, that a compiled function holds."""
    scope, is_model = _scope_of(module), module is session.model()
    if is_model or _is_first_part(session, module):
        scope.input_shape = tensors.shape_of(batch)
    if not session.calls:
        phases.hook_libraries()
    session.calls += is_model
    thread.tracker.last_model = session.model
    return _begin_call(scope, [session], batch)


def _scope_of(module: Any) -> Scope:
    """A checkpoint may recompute from within the gradient of any module that it holds."""
    recomputed = thread.tracker.in_backward
    return Scope(Kind.LAYER, weakref.ref(module), recomputed=recomputed, on_demand=recomputed)
