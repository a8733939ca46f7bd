"""`instrument`, `report`, `reset` and `remove` for Keras on TensorFlow."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import tensorflow as tf

from layerclock._errors import log, unsupported_versions
from layerclock._results.profile import Profile
from layerclock._results.recording import Recording, not_instrumented
from layerclock._results.selection import Selection
from layerclock._results.sites import Mode
from layerclock._results.snapshot import take_snapshot
from layerclock._support import keras_caveats
from layerclock._tensorflow import (
    anatomy,
    families,
    flavours,
    gpus,
    gradient_hooks,
    keras_hooks,
    lifecycle_hooks,
    module_hooks,
    op_labels,
    op_library,
    phase_hooks,
    replica_hooks,
    stages,
    twins,
)
from layerclock._tensorflow.cursor import eager_cursor
from layerclock._tensorflow.flavour import Flavour
from layerclock._tensorflow.frames import Frame, Kind
from layerclock._tensorflow.scopes import Inside, Region, StepStart
from layerclock._tensorflow.session import Session, sessions, trials

_HOOKS = (gpus, gradient_hooks, module_hooks, op_labels, phase_hooks, replica_hooks, twins)
_KERAS_HOOKS = (keras_hooks.install, lifecycle_hooks.install, phase_hooks.install_in_keras)

_NO_STEPS = (
    "Run fit, evaluate, predict or your own loop first. A tf.function that was traced "
    "before instrument() is not timed: create it again afterwards."
)

_lock = threading.RLock()
_hooks = ExitStack()  # they are in place only while some model is instrumented
_hooked: set[Flavour | None] = set()  # None is TensorFlow itself
_finalizers: dict[int, Any] = {}


def check(model: Any, selection: Selection) -> None:
    """Better an error before training starts than wrong figures, or none, after it."""
    gpus.check()
    if flavours.is_plain_module(model) and not callable(model):
        raise TypeError(
            f"{type(model).__name__} has no __call__ method, so layerclock cannot tell where its "
            "steps begin. Add one that runs the forward pass."
        )
    op_library.load()
    if selection.patterns and is_built(model):
        Recording(model, selection, anatomy).check_patterns()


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
        _finalizers[id(model)] = weakref.finalize(model, _forget, id(model))
        _finalizers[id(model)].atexit = False
        try:
            _hook(session)
            session.replaced_step_functions = keras_hooks.replace_step_functions(model)
        except BaseException:
            _forget(id(model))
            raise


@contextmanager
def instrumented_apart(model: Any) -> Iterator[Session]:
    """Record `model` for a while. What the user records of it, or of a part, notices nothing."""
    gpus.check()
    op_library.load()
    session, last_model = Session(model, Selection()), eager_cursor().last_model
    with _lock:
        aside = {id(m): sessions.pop(id(m)) for m in session.tree.members() if id(m) in sessions}
        sessions[id(model)] = session
        trials.add(session)
    try:
        _hook(session)
        yield session
    finally:
        with _lock:
            del sessions[id(model)]
            sessions.update(aside)
            trials.remove(session)
            eager_cursor().last_model = last_model
            _unhook(session)


def _hook(session: Session) -> None:
    with _lock:
        try:
            if None not in _hooked:
                _hooked.add(None)
                for hooks in _HOOKS:
                    hooks.install(_hooks)
            for flavour in set(flavours.known) - _hooked:
                _hooked.add(flavour)
                for install in _KERAS_HOOKS:
                    install(_hooks, flavour)
        except (AttributeError, KeyError) as error:
            raise unsupported_versions("TensorFlow and Keras", error) from error
        if flavours.is_plain_module(session.tree.root.layer()):
            module_hooks.hook_modules_of(session)


def _unhook(session: Session) -> None:
    families.discard(session)
    if not sessions:
        _hooks.close()
        _hooked.clear()


def report(model: Any, mode: Mode | None) -> Profile:
    session = _session_of(model)
    session.tree.grow(session.tree.root)
    complaints = session.selection.complaints(session.tree.paths()) if is_built(model) else []
    caveats = keras_caveats(flavour.library) if (flavour := flavours.of(model)) else []
    devices = [tf.DeviceSpec.from_string(device) for device in session.devices]
    return take_snapshot(
        [track.journal for track in session.tracks],
        [f"CPU:{device.device_index}" for device in devices] if len(devices) > 1 else ["CPU"],
        mode,
        model=model.name,
        layers=session.tree.facts(),
        notes=[*session.notices, *complaints, *caveats],
        every=session.selection.every,
        gpus=gpus.stream_names,
        advice=_NO_STEPS,
    )


def reset(model: Any) -> None:
    _session_of(model).clear()


def remove(model: Any) -> None:
    if session := _forget(id(model)):
        keras_hooks.restore_step_functions(model)
        if session.has_seeded_ops:
            log.warning("layerclock: %s", twins.SEEDED_OPS_RESTART)


def open_scope(region: str | None) -> Inside:
    if not sessions:
        return Inside(None)
    return StepStart(Frame(Kind.GROUP)) if region is None else Region(region)


def mark(x: Any, name: str) -> Any:
    return stages.mark(x, name) if sessions else x


def is_built(model: Any) -> bool:
    return bool(model.built if flavours.of(model) else model.variables)


def _session_of(model: Any) -> Session:
    if id(model) not in sessions:
        raise not_instrumented(model.name)
    return sessions[id(model)]


def _forget(model_id: int) -> Session | None:
    with _lock:
        session = sessions.pop(model_id, None)
        if session is not None:
            _finalizers.pop(model_id).detach()
            _unhook(session)
        return session
