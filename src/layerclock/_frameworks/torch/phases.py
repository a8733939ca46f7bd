"""Follow the loop around the model: fetching batches, clipping, collectives and the like.

Outside a step block, each such phase is recorded by itself. `_analysis/loop_steps.py` joins them
with the calls of the model.
"""

from __future__ import annotations

import inspect
import sys
import threading
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

from layerclock._frameworks.patching import Function, Patch
from layerclock._frameworks.torch import private_torch
from layerclock._frameworks.torch.session import TorchSession, sessions
from layerclock._frameworks.torch.tracker import thread
from layerclock._model.records import Phase
from layerclock._runtime.open_scope import OpenScope
from layerclock._runtime.registry import guarded
from layerclock._runtime.scopes import Kind, Scope


@guarded
def hook_libraries() -> None:
    """Those that have been imported by now."""
    for phase, functions in private_torch.PHASE_FUNCTIONS.items():
        for module in filter(sys.modules.__contains__, functions) if sessions else ():
            sessions.install(_install, module, phase)


@guarded
def scope_for(phase: Phase, updated: Iterable[TorchSession] | None = None) -> OpenScope | None:
    """None if no model records it, or if it is under way.

    `updated` are the models of the optimizer that is to step.
    """
    tracker = thread.tracker
    if phases := {at.attribution.payer.phase for at in tracker.positions.values() if at.owner}:
        return None if phases == {phase} else OpenScope(tracker, Scope(Kind.PHASE, phase=phase))
    if phase == "loss" or (tracker.in_backward and phase != "reduce"):
        return None
    following = [
        each
        for each in (list(sessions.values()) if updated is None else updated)
        if each.is_in_own_loop
        # A fetch comes before it is decided whether its step is timed.
        if (phase == "data" and each.thread == threading.get_ident())
        or (phase != "data" and (updated or each.follows_updates) and each not in tracker.skipping)
    ]
    if not following:
        return None
    return tracker.begin(Scope(Kind.PHASE, phase=phase, in_own_loop=True), following)


def _install(undo: ExitStack, module: str, phase: Phase) -> None:
    for path in private_torch.PHASE_FUNCTIONS[phase][module].split():
        holder, _, name = path.rpartition(".")
        owner = vars(sys.modules[module]).get(holder) if holder else sys.modules[module]
        if owner and inspect.isfunction(vars(owner).get(name)):
            _hook(Patch(undo, owner, name), phase)


def _hook(patch: Patch, phase: Phase) -> None:
    def in_phase(original: Function, args: Any, kwargs: Any) -> Any:
        if patch.is_buried or (scope := scope_for(phase)) is None:
            return original(*args, **kwargs)
        with scope:
            return original(*args, **kwargs)

    patch.apply(private_torch.stand_in(patch.original, in_phase))
