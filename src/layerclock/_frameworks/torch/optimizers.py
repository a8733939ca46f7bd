"""Follow the steps of optimizers, be they called from another optimizer or from a gradient hook."""

from __future__ import annotations

import sys
from contextlib import ExitStack
from types import FrameType
from typing import Any

from torch.compiler import is_compiling
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from layerclock._frameworks.patching import Function, defining_class, patch
from layerclock._frameworks.torch import private_torch
from layerclock._frameworks.torch.session import sessions
from layerclock._frameworks.torch.tracker import thread
from layerclock._runtime.open_scope import OpenScope
from layerclock._runtime.registry import guarded
from layerclock._runtime.scopes import Kind, Scope

_STEP = Scope(Kind.PHASE, phase="optimizer")
_MOST_FRAMES = 12  # between the `step` of a wrapper and that of the optimizer in it


def install(undo: ExitStack) -> None:
    undo.enter_context(register_optimizer_step_pre_hook(_before_step))
    undo.enter_context(register_optimizer_step_post_hook(_after_step))


def _is_timed() -> bool:
    """No hook hears of a step that raises, so a scope or a backward pass must close around it."""
    if is_compiling() or private_torch.compiler_is_watching():
        return False
    tracker = thread.tracker
    return bool(tracker.positions and (tracker.open_scopes or tracker.in_backward))


def _before_step(*_: Any) -> None:
    if _is_timed():
        OpenScope(thread.tracker, _STEP).open()
        _hook_wrappers(sys._getframe(1))


def _after_step(*_: Any) -> None:
    for last in thread.tracker.open_scopes[-1:] if _is_timed() else ():
        if last.scope is _STEP:
            last.close()


@guarded
def _hook_wrappers(frame: FrameType | None) -> None:
    """PyTorch calls no hook for a wrapper that skips `Optimizer.__init__`. Its frame shows it."""
    for _ in range(_MOST_FRAMES):
        if (frame := frame and frame.f_back) is None:
            return
        wrapper = frame.f_locals.get("self") if frame.f_code.co_name == "step" else None
        if isinstance(wrapper, Optimizer) and not private_torch.has_step_hooks(wrapper):
            owner = defining_class(type(wrapper), "step")
            sessions.install(_hook_class, owner)


def _hook_class(undo: ExitStack, owner: type) -> None:
    patch(undo, owner, "step", _step_wrapper)


def _step_wrapper(original: Function, /, *args: Any, **kwargs: Any) -> Any:
    if not _is_timed():
        return original(*args, **kwargs)
    with OpenScope(thread.tracker, Scope(Kind.PHASE, phase="optimizer")):
        return original(*args, **kwargs)
