"""`instrument`, `report`, `reset` and `remove` for Keras on TensorFlow."""

from __future__ import annotations

import threading
import weakref
from contextlib import ExitStack
from typing import Any

import tensorflow as tf

from layerclock._errors import LayerclockError, UnknownNameError, log, unsupported_versions
from layerclock._results.profile import Profile
from layerclock._results.selection import Selection
from layerclock._results.sites import Mode
from layerclock._results.snapshot import take_snapshot
from layerclock._tensorflow import (
    families,
    gpus,
    gradient_hooks,
    keras_hooks,
    lifecycle_hooks,
    module_hooks,
    op_labels,
    op_library,
    phase_hooks,
    replica_hooks,
    twins,
)
from layerclock._tensorflow.frames import Frame, Kind
from layerclock._tensorflow.layer_tree import LayerTree
from layerclock._tensorflow.scopes import Inside, Region, StepStart
from layerclock._tensorflow.session import Session, sessions

_HOOKS = (
    gpus,
    gradient_hooks,
    keras_hooks,
    lifecycle_hooks,
    module_hooks,
    op_labels,
    phase_hooks,
    replica_hooks,
    twins,
)

_lock = threading.RLock()
_hooks = ExitStack()  # they are in place only while some model is instrumented
_finalizers: dict[int, Any] = {}


def check(model: Any, selection: Selection) -> None:
    """Better an error before training starts than wrong figures, or none, after it."""
    gpus.check()
    if isinstance(model, tf.Module) and not callable(model):
        raise TypeError(
            f"{type(model).__name__} has no __call__ method, so layerclock cannot tell where its "
            "steps begin. Add one that runs the forward pass."
        )
    op_library.load()
    if selection.patterns and _is_built(model):
        complaints = selection.complaints(LayerTree(model, selection).paths())
        if complaints:
            raise UnknownNameError(" ".join(complaints))


def instrument(model: Any, selection: Selection) -> None:
    check(model, selection)
    session = Session(model, selection)
    with _lock:
        previous = sessions.get(id(model))
        sessions[id(model)] = session
        if previous is not None:
            families.discard(previous)
            session.replaced_step_functions = previous.has_seeded_ops
            session.fitting = previous.fitting
            return
        first = not _finalizers
        _finalizers[id(model)] = weakref.finalize(model, _forget, id(model))
        _finalizers[id(model)].atexit = False
        try:
            if first:
                for hooks in _HOOKS:
                    hooks.install(_hooks)
            session.replaced_step_functions = keras_hooks.replace_step_functions(model)
            if isinstance(model, tf.Module):
                module_hooks.hook_modules_of(session)
        except BaseException as error:
            _forget(id(model))
            if isinstance(error, AttributeError | KeyError):
                raise unsupported_versions(error) from error
            raise


def report(model: Any, mode: Mode | None) -> Profile:
    session = _session_of(model)
    session.tree.grow(session.tree.root)
    complaints = session.selection.complaints(session.tree.paths()) if _is_built(model) else []
    devices = [tf.DeviceSpec.from_string(device) for device in session.devices]
    return take_snapshot(
        [track.journal for track in session.tracks],
        [f"CPU:{device.device_index}" for device in devices] if len(devices) > 1 else ["CPU"],
        mode,
        model=model.name,
        layers=session.tree.facts(),
        notes=[*session.notices, *complaints],
        every=session.selection.every,
        gpus=gpus.stream_names,
    )


def reset(model: Any) -> None:
    session = _session_of(model)
    for track in session.tracks:
        track.journal.clear()
    for sampler, _ in list(session.samplers.values()):
        sampler.restart()


def remove(model: Any) -> None:
    if session := _forget(id(model)):
        keras_hooks.restore_step_functions(model)
        if session.has_seeded_ops:
            log.warning("layerclock: %s", twins.SEEDED_OPS_RESTART)


def open_scope(region: str | None) -> Inside:
    if not sessions:
        return Inside(None)
    return StepStart(Frame(Kind.GROUP)) if region is None else Region(region)


def _is_built(model: Any) -> bool:
    return bool(model.variables if isinstance(model, tf.Module) else model.built)


def _session_of(model: Any) -> Session:
    if id(model) not in sessions:
        raise LayerclockError(
            f"{model.name!r} is not instrumented. Call layerclock.instrument(model) before "
            "training it. A copy, a loaded model or a part of a model needs its own call."
        )
    return sessions[id(model)]


def _forget(model_id: int) -> Session | None:
    with _lock:
        session = sessions.pop(model_id, None)
        if session is not None:
            families.discard(session)
            _finalizers.pop(model_id).detach()
            if not _finalizers:
                _hooks.close()
        return session
