"""Follow the steps of optimizers, be they called from another optimizer or from a gradient hook."""

from __future__ import annotations

import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from types import FrameType
from typing import Any

from torch.compiler import is_compiling
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from layerclock._frameworks.patching import Function, Patch, defining_class
from layerclock._frameworks.torch import anatomy, layer_updates, phases, private_torch
from layerclock._frameworks.torch.private_torch import outside_compiler
from layerclock._frameworks.torch.session import TorchSession, sessions
from layerclock._frameworks.torch.tracker import thread
from layerclock._runtime import sampling
from layerclock._runtime.open_scope import OpenScope
from layerclock._runtime.registry import guarded

_MOST_FRAMES = 12  # between the `step` of a wrapper and that of the optimizer in it


class _Step:
    """One call of `step`. Its closure, which may hold the rest of the loop, is no part of it."""

    def __init__(self, updated: list[TorchSession] | None, frame: FrameType | None = None) -> None:
        self.updated = updated
        self.optimizer: Callable[[], Any] = lambda: None
        self.frame = id(frame)  # the frame itself would keep its tensors after an exception
        self._scope: OpenScope | None = None

    def open(self) -> None:
        self._scope = phases.scope_for("optimizer", self.updated)
        if self._scope:
            self._scope.open()

    def close(self, failed: bool = False) -> None:
        if self._scope:
            self._scope.close(failed)

    def with_closure(self, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """The arguments of `step`, of which the first is the optimizer."""
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if not callable(closure) or hasattr(closure, "step"):  # a `GradScaler` is no closure
            return args, kwargs

        def outside(*inner_args: Any, **inner_kwargs: Any) -> Any:
            outside_compiler(self.close)
            loss = closure(*inner_args, **inner_kwargs)
            outside_compiler(self.open)
            return loss

        private_torch.hide_from_compiler(outside)
        if "closure" in kwargs:
            return args, kwargs | {"closure": outside}
        return (args[0], outside, *args[2:]), kwargs


class _Thread(threading.local):
    def __init__(self) -> None:
        self.steps: list[_Step] = []  # those under way


_thread = _Thread()
# For each optimizer: the state of the registry, and the sessions that had any of its weights then.
_owners: weakref.WeakKeyDictionary[Any, tuple[int, set[int]]] = weakref.WeakKeyDictionary()


def install(undo: ExitStack) -> None:
    for each in (_before_step, _after_step):
        private_torch.hide_from_compiler(each)
    undo.enter_context(register_optimizer_step_pre_hook(_before_step))
    undo.enter_context(register_optimizer_step_post_hook(_after_step))
    undo.callback(close_abandoned)


@guarded
def close_abandoned(above: FrameType | None = None) -> None:
    """No hook hears of a step that raises. Its frame is then no longer on the stack."""
    if steps := _thread.steps:
        running = set(map(id, _frames(above or sys._getframe())))
        while steps and steps[-1].frame not in running:
            steps[-1].close(failed=True)
            steps.pop()


def _before_step(optimizer: Any, args: Any, kwargs: Any) -> Any:
    if is_compiling():
        return None
    if not private_torch.compiler_is_watching():
        layer_updates.follow(optimizer)
    return outside_compiler(_begin_step, sys._getframe(1), optimizer, args, kwargs)


def _after_step(*_: Any) -> None:
    if not is_compiling():
        outside_compiler(_end_step, id(sys._getframe(1)))


def run_as_step(
    optimizer: Any, function: Function, args: Any, weights: Function | None = None
) -> Any:
    """For an update of which no hook has heard. `weights()` stands in for its `param_groups`."""
    close_abandoned()
    if _thread.steps:
        return function(*args)
    _begin_step(sys._getframe(), optimizer, (optimizer,), {}, weights)
    result = function(*args)
    _end_step(id(sys._getframe()))
    return result


def _begin_step(
    frame: FrameType, optimizer: Any, args: Any, kwargs: Any, weights: Function | None = None
) -> tuple[Any, Any]:
    close_abandoned(frame)
    _thread.steps.append(step := _Step(_updated_by(optimizer, weights) or [], frame))
    if TorchSession.have_counted:
        step.optimizer = weakref.ref(optimizer)
        note_state(optimizer)
    step.open()
    if thread.tracker.positions:
        _hook_wrappers(frame)
    return step.with_closure(args, kwargs)


def _end_step(frame: int) -> None:
    steps = _thread.steps
    while any(each.frame == frame for each in steps):
        if (step := steps[-1]).frame == frame and not thread.tracker.in_backward:
            for session in step.updated or ():
                if not session.follows_updates:
                    phases.hook_libraries()
                sampling.updated(thread.tracker, session)
        step.close()
        steps.pop()  # only now, in case Ctrl-C strikes
        if (optimizer := step.optimizer()) is not None:
            note_state(optimizer)
            for session in () if thread.tracker.in_backward else step.updated or ():
                if session.counter:
                    session.counter.end_step()


@guarded
def note_state(optimizer: Any) -> None:
    for session in list(sessions.values()):
        if session.counter:
            session.training_memory.note(optimizer)


@guarded
def _updated_by(optimizer: Any, weights: Function | None) -> list[TorchSession]:
    """The models in loops of the user's own whose weights it has.

    It may have copies, as in mixed precision. So a model that no optimizer has takes any.
    """
    candidates = {key: each for key, each in list(sessions.items()) if each.is_in_own_loop}
    changes, owners = _owners.get(optimizer, (-1, set()))
    if candidates and changes != sessions.changes:
        groups = getattr(optimizer, "param_groups", ())
        own = set(map(id, weights() if weights else (w for each in groups for w in each["params"])))
        models = {key: each.model() for key, each in candidates.items()}
        owners = {
            k for k, x in models.items() if not own.isdisjoint(map(id, anatomy.weights_of(x)))
        }
        _owners[optimizer] = sessions.changes, owners
    if not owners:
        owners = candidates.keys() - {key for _, keys in list(_owners.values()) for key in keys}
    return [each for key, each in candidates.items() if key in owners and not each.stopped]


def _frames(frame: FrameType) -> Iterator[FrameType]:
    """Those of its callers."""
    while frame.f_back:
        yield (frame := frame.f_back)


@guarded
def _hook_wrappers(frame: FrameType) -> None:
    """PyTorch calls no hook for a wrapper that skips `Optimizer.__init__`. Its frame shows it."""
    for _, caller in zip(range(_MOST_FRAMES), _frames(frame), strict=False):
        wrapper = caller.f_locals.get("self") if caller.f_code.co_name == "step" else None
        if isinstance(wrapper, Optimizer) and not private_torch.has_step_hooks(wrapper):
            sessions.install(_hook_class, defining_class(type(wrapper), "step"))


def _hook_class(undo: ExitStack, owner: type) -> None:
    hook = Patch(undo, owner, "step")

    def in_step(original: Function, args: Any, kwargs: Any) -> Any:
        if hook.is_buried:
            return original(*args, **kwargs)
        step = _Step(None)
        args, kwargs = step.with_closure(args, kwargs)
        try:
            step.open()
            return original(*args, **kwargs)
        finally:
            step.close()

    hook.apply(private_torch.stand_in(hook.original, in_step))
