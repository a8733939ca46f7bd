"""`instrument`, `report`, `reset` and `remove` for Keras on TensorFlow."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import tensorflow as tf

from layerclock._analysis.snapshot import take_snapshot
from layerclock._errors import log, unsupported_versions
from layerclock._frameworks.keras import libraries, lifecycle_hooks
from layerclock._frameworks.keras.library import KerasLibrary
from layerclock._frameworks.tensorflow import anatomy, gpus
from layerclock._frameworks.tensorflow.hooks import (
    gradient_hooks,
    keras_hooks,
    module_hooks,
    op_labels,
    phase_hooks,
    replica_hooks,
    stages,
)
from layerclock._frameworks.tensorflow.hooks.frames import Kind, Scope
from layerclock._frameworks.tensorflow.hooks.scopes import Inside, Region, StepStart
from layerclock._frameworks.tensorflow.hooks.trackers import eager_tracker
from layerclock._frameworks.tensorflow.markers import function_calls, traced_functions
from layerclock._frameworks.tensorflow.op import op_library
from layerclock._frameworks.tensorflow.session import Session, sessions, trials
from layerclock._frameworks.versions import keras_caveats
from layerclock._model.profile import Profile
from layerclock._model.records import Mode
from layerclock._runtime.selection import Selection
from layerclock._runtime.session import Recording, not_instrumented

_HOOKS = (gpus, gradient_hooks, module_hooks, op_labels, phase_hooks, replica_hooks, function_calls)
_KERAS_HOOKS = (keras_hooks.install, lifecycle_hooks.install, phase_hooks.install_in_keras)

_NO_STEPS = (
    "Run fit, evaluate, predict or your own loop first. A tf.function that was traced "
    "before instrument() is not timed: create it again afterwards."
)

_lock = threading.RLock()
_hooks = ExitStack()  # they are in place only while some model is instrumented
_hooked: set[KerasLibrary | None] = set()  # None is TensorFlow itself
_finalizers: dict[int, Any] = {}


def check(model: Any, selection: Selection) -> None:
    """Better an error before training starts than wrong figures, or none, after it."""
    gpus.check()
    if libraries.is_plain_module(model) and not callable(model):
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
            traced_functions.discard(previous)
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
    session, last_model = Session(model, Selection()), eager_tracker().last_model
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
            eager_tracker().last_model = last_model
            _unhook(session)


def _hook(session: Session) -> None:
    with _lock:
        try:
            if None not in _hooked:
                _hooked.add(None)
                for hooks in _HOOKS:
                    hooks.install(_hooks)
            for library in set(libraries.known) - _hooked:
                _hooked.add(library)
                for install in _KERAS_HOOKS:
                    install(_hooks, library)
        except (AttributeError, KeyError) as error:
            raise unsupported_versions("TensorFlow and Keras", error) from error
        if libraries.is_plain_module(session.tree.root.layer()):
            module_hooks.hook_modules_of(session)


def _unhook(session: Session) -> None:
    traced_functions.discard(session)
    if not sessions:
        _hooks.close()
        _hooked.clear()


def report(model: Any, mode: Mode | None) -> Profile:
    session = _session_of(model)
    session.tree.grow(session.tree.root)
    complaints = session.selection.complaints(session.tree.paths()) if is_built(model) else []
    caveats = keras_caveats(library.module) if (library := libraries.of(model)) else []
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
            log.warning("layerclock: %s", function_calls.SEEDED_OPS_RESTART)


def open_scope(region: str | None) -> Inside:
    if not sessions:
        return Inside(None)
    return StepStart(Scope(Kind.STEP_BLOCK)) if region is None else Region(region)


def mark(x: Any, name: str) -> Any:
    return stages.mark(x, name) if sessions else x


def is_built(model: Any) -> bool:
    return bool(model.built if libraries.of(model) else model.variables)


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
