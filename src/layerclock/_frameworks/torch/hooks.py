"""Follow the calls of modules and optimizers, and the user's own steps and regions.

The hook sits on the class. A hook on a module would be pickled with it, and would switch off
PyTorch's fast paths.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.compiler import is_compiling
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from layerclock._frameworks.patching import Function, replace
from layerclock._frameworks.torch import anatomy, private_torch, shortcuts, worker_threads
from layerclock._frameworks.torch.private_torch import compiler_is_watching, is_tracing
from layerclock._frameworks.torch.walker import (
    REGION_CALL,
    Session,
    Walker,
    sessions,
    tensors_in,
    thread,
)
from layerclock._model.records import Phase

COMPILED = (
    "Code under torch.compile is fused and calls no module, so it cannot be timed by layer. Run "
    "the model uncompiled while you time it, as under torch.compiler.set_stance('force_eager')."
)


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


def _call(original: Function, module: Any, args: Any, kwargs: Any) -> Any:
    if (session := sessions.get(id(module))) is not None:
        return _call_model(session, original, module, args, kwargs)
    if len(walkers := thread.walkers) == 1 == len(sessions):
        walker = walkers[0]
        outer = walker.spot if walker.device is None else None
        if outer and outer.caller and (known := outer.known_way(module)):
            return shortcuts.call_module(walker, outer, known, original, module, args, kwargs)
    if (inner := private_torch.wrapped_by_compile(module)) is not None and id(inner) in sessions:
        return _call_compiled(sessions[id(inner)], original, module, args, kwargs)
    if isinstance(module, DistributedDataParallel) and (session := sessions.get(id(module.module))):
        session.waits_for_ranks = True
    if not thread.walkers:
        return worker_threads.call(original, module, args, kwargs)
    if isinstance(module, private_torch.Loss):
        with _in_phase("loss"):
            return _call_inside(original, module, args, kwargs, None)
    return _call_inside(original, module, args, kwargs, None)


def _call_compiled(
    session: Session, original: Function, module: Any, args: Any, kwargs: Any
) -> Any:
    """Under a stance that keeps it eager, the call does reach the model."""
    before = session.calls
    output = original(module, *args, **kwargs)
    if session.calls == before:
        session.complain(f"Calls through torch.compile are not timed. {COMPILED}")
    return output


def _call_model(session: Session, original: Function, model: Any, args: Any, kwargs: Any) -> Any:
    if anatomy.whole_because(model):
        session.complain(f"Calls after .compile() are not timed. {COMPILED}")
        return original(model, *args, **kwargs)
    session.calls += 1
    thread.last_session = id(model)
    batch = _first_input(tensors_in((args, kwargs)))
    walker = next((each for each in thread.walkers if each.session is session), None)
    region = walker.spot if walker and walker.call == REGION_CALL else None
    if walker is not None and (region is None or region.payer.backward):
        return _call_inside(original, model, args, kwargs, batch)
    walker, failed = session.walker(), True
    try:
        walker.begin_call(batch)
        output = _call_inside(original, model, args, kwargs, batch)
        failed = False
    finally:
        walker.pause(failed)
        if region is not None:
            walker.begin_region(region)
    return output


def _first_input(tensors: list[Any]) -> Any:
    """A tabular model's categorical columns may be an empty tensor, which says nothing."""
    return next((each for each in tensors if each.numel()), tensors[0] if tensors else None)


def _call_inside(original: Function, module: Any, args: Any, kwargs: Any, batch: Any) -> Any:
    moves, output = [(walker, walker.enter(module, batch)) for walker in thread.walkers], None
    try:
        output = original(module, *args, **kwargs)
    finally:
        for walker, outer in moves:
            if outer is not None:
                walker.exit(outer, output)
    return output


@contextmanager
def _in_phase(phase: Phase) -> Iterator[None]:
    earlier = [(walker, walker.spot) for walker in thread.walkers if walker.in_run and walker.spot]
    try:
        for walker, spot in earlier:
            walker.move(spot.in_phase(phase))
        yield
    finally:
        for walker, spot in earlier:
            if walker.spot is not None:
                walker.move(spot)


def _before_optimizer(*_: Any) -> None:
    _change_phase("other", "optimizer")


def _after_optimizer(*_: Any) -> None:
    _change_phase("optimizer", "other")


def _change_phase(old: Phase, new: Phase) -> None:
    if is_compiling() or compiler_is_watching():
        return
    for walker in thread.walkers:
        if (
            walker.in_run
            and walker.has_own_phases
            and walker.spot
            and walker.spot.payer.phase == old
        ):
            walker.move(walker.spot.in_phase(new))


@contextmanager
def step() -> Iterator[None]:
    begun: list[Walker] = []
    failed = True
    try:
        for walker in [session.walker() for session in list(sessions.values())]:
            if walker not in thread.walkers:
                begun.append(walker)
                walker.begin_run(None)
        yield
        failed = False
    finally:
        for walker in begun:
            walker.end_run(None, failed)


@contextmanager
def region(name: str) -> Iterator[None]:
    """Outside any step, a region goes to the model called last, or failing that, the newest."""
    with ExitStack() as undo:
        session = sessions.get(thread.last_session or 0) or next(reversed(sessions.values()), None)
        if session is not None and not thread.walkers:
            undo.push(lambda kind, *_: session.walker().pause(failed=kind is not None))
            session.walker().begin_region(session.top)
        for walker in thread.walkers:
            if (outer := walker.spot) is not None:
                undo.callback(walker.exit, outer, None)
                walker.move(outer.in_region(name), entering=True)
        yield
