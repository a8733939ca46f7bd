"""`instrument`, `report`, `reset` and `remove` for Keras on TensorFlow."""

from __future__ import annotations

import threading
import weakref
from contextlib import ExitStack
from typing import Any

import tensorflow as tf

from layerclock._errors import LayerclockError, UnknownLayerError, log
from layerclock._results.profile import Profile
from layerclock._results.selection import Selection
from layerclock._results.sites import Mode
from layerclock._results.snapshot import take_snapshot
from layerclock._tensorflow import gradient_hooks, keras_hooks, op_library, twins
from layerclock._tensorflow.session import Session, sessions

_lock = threading.RLock()
_hooks = ExitStack()  # they are in place only while some model is instrumented
_finalizers: dict[int, Any] = {}


def instrument(model: Any, selection: Selection) -> None:
    _refuse_what_cannot_be_timed(model)
    op_library.load()
    session = Session(model, selection)
    if model.built and (complaints := selection.complaints(session.tree.paths())):
        raise UnknownLayerError(" ".join(complaints))

    with _lock:
        previous = sessions.get(id(model))
        sessions[id(model)] = session
        if previous is not None:
            twins.discard(previous)
            session.replaced_step_functions = previous.has_seeded_ops
            return
        first = not _finalizers
        _finalizers[id(model)] = weakref.finalize(model, _forget, id(model))
        _finalizers[id(model)].atexit = False
        try:
            if first:
                for hooks in (keras_hooks, gradient_hooks, twins):
                    hooks.install(_hooks)
            session.replaced_step_functions = keras_hooks.renew_step_functions(model)
        except BaseException:
            _forget(id(model))
            raise


def report(model: Any, mode: Mode | None) -> Profile:
    session = _session_of(model)
    session.tree.grow(session.tree.root)
    return take_snapshot(
        session.journal,
        mode,
        model=model.name,
        device="CPU",
        layers=session.tree.facts(),
        notes=session.selection.complaints(session.tree.paths()) if model.built else [],
    )


def reset(model: Any) -> None:
    _session_of(model).journal.clear()


def remove(model: Any) -> None:
    if session := _forget(id(model)):
        keras_hooks.renew_step_functions(model)
        if session.has_seeded_ops:
            log.warning("layerclock: %s", twins.SEEDED_OPS_RESTART)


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
            twins.discard(session)
            _finalizers.pop(model_id).detach()
            if not _finalizers:
                _hooks.close()
        return session


def _refuse_what_cannot_be_timed(model: Any) -> None:
    """Better an error before training starts than wrong figures after it."""
    if tf.config.get_visible_devices("GPU") or tf.config.get_visible_devices("TPU"):
        raise LayerclockError(
            "layerclock can time only the CPU, and TensorFlow sees an accelerator, where the "
            "host's clock would show when work is queued and not how long it takes. To time the "
            "model on the CPU, first call tf.config.set_visible_devices([], 'GPU')."
        )
    strategy = getattr(model, "distribute_strategy", None) or tf.distribute.get_strategy()
    if strategy.num_replicas_in_sync > 1:
        raise LayerclockError(
            f"layerclock cannot time {strategy.num_replicas_in_sync} replicas at once. "
            f"Build the model outside the {type(strategy).__name__} to time it."
        )
