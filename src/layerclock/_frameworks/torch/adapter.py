"""`instrument`, `report`, `reset` and `remove` for PyTorch."""

from __future__ import annotations

import sys
import threading
import weakref
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

from layerclock._analysis.snapshot import take_snapshot
from layerclock._errors import LayerclockError, unsupported_versions
from layerclock._frameworks.concrete import adapter as concrete
from layerclock._frameworks.torch import anatomy, backward, gpus, hooks, private_torch
from layerclock._frameworks.torch.walker import Session, sessions, thread
from layerclock._model.profile import Profile
from layerclock._model.records import Mode
from layerclock._runtime.selection import Selection
from layerclock._runtime.session import not_instrumented
from layerclock._runtime.streams import use_events

_REMEDIES = {
    "torch.compile": hooks.COMPILED,
    "TorchScript": "Time the module as it was before torch.jit.",
    "DataParallel": "Time its .module on one GPU, or use DistributedDataParallel.",
}
_NO_STEPS = f"Call the model first, as model(x) and not model.forward(x). {hooks.COMPILED}"
_NO_CIRCUIT = "For FHE, call compile_torch_model after instrument() and run that."

_lock = threading.RLock()
_hooks = ExitStack()  # they are in place only while some model is instrumented
_finalizers: dict[int, Any] = {}


def instrument(model: Any, selection: Selection) -> None:
    if cause := anatomy.whole_because(model):
        raise LayerclockError(f"This model runs under {cause}. {_REMEDIES[cause]}")
    gpus.home_of(model)
    session = Session(model, selection)
    session.check_patterns()
    with _lock:
        if previous := sessions.get(id(model)):
            previous.stopped = True
            if runs := previous.encrypted:
                session.encrypted = type(runs)(model, selection, runs.plan)
        else:
            _finalizers[id(model)] = weakref.finalize(model, _forget, id(model))
            _finalizers[id(model)].atexit = False
        is_first, sessions[id(model)] = not sessions, session
        try:
            if is_first:
                use_events(_hooks)
                hooks.install(_hooks)
                backward.install(_hooks)
                concrete.install(_hooks)
        except BaseException as error:
            _forget(id(model))
            if isinstance(error, AttributeError | KeyError):
                raise unsupported_versions("PyTorch", error) from error
            raise


def report(model: Any, mode: Mode | None) -> Profile:
    session = session_of(model)
    name = type(_unwrapped(model)).__name__
    if session.encrypted and mode in (None, "predict"):
        return session.encrypted.report(name)
    session.tree.grow(session.tree.root)
    uses_concrete = "concrete.ml" in sys.modules
    return take_snapshot(
        [session.journal],
        ["CPU"],
        mode,
        model=name,
        layers=session.tree.facts(),
        notes=session.notices,
        every=session.selection.every,
        gpus=gpus.stream_names,
        advice=f"{_NO_CIRCUIT} Otherwise: {_NO_STEPS}" if uses_concrete else _NO_STEPS,
    )


def reset(model: Any) -> None:
    session = session_of(model)
    for recording in filter(None, (session, session.encrypted)):
        recording.clear()


def remove(model: Any) -> None:
    _forget(id(_unwrapped(model)))


def open_scope(region: str | None) -> AbstractContextManager[object]:
    if not sessions or private_torch.compiler_is_watching():
        return nullcontext()
    return hooks.step() if region is None else hooks.region(region)


def mark(x: Any, name: str) -> Any:
    for walker in () if private_torch.compiler_is_watching() else thread.walkers:
        walker.session.complain(
            f"mark(x, {name!r}) is for TensorFlow, so it has no row. In PyTorch, use a block: "
            f"with layerclock.region({name!r})."
        )
    return x


def session_of(model: Any) -> Session:
    if (session := sessions.get(id(_unwrapped(model)))) is None:
        raise not_instrumented(type(model).__name__)
    return session


def _unwrapped(model: Any) -> Any:
    inner = private_torch.wrapped_by_compile(model)
    return model if inner is None else inner


def _forget(model_id: int) -> None:
    with _lock:
        if session := sessions.pop(model_id, None):
            session.stopped = True
            _finalizers.pop(model_id).detach()
            if not sessions:
                _hooks.close()
