"""Follow `fit` through the events that it sends to its callbacks, and time those callbacks."""

from __future__ import annotations

import functools
from contextlib import ExitStack
from time import perf_counter
from typing import Any

from layerclock._frameworks.keras.library import KerasLibrary
from layerclock._frameworks.keras.session import KerasSession, Sessions
from layerclock._frameworks.patching import Function, Patch, patch
from layerclock._model.records import MODES, Mode


def install(undo: ExitStack, library: KerasLibrary, sessions: Sessions) -> None:
    patch(undo, library.trainer, "fit", functools.partial(follow_fit, sessions))
    owner = library.module.callbacks.CallbackList
    hooks: dict[str, Function] = {
        "on_epoch_begin": _begin_epoch,
        "on_epoch_end": _end_epoch,
        "on_test_begin": _begin_validation,
        "on_test_end": _end_validation,
    }
    for mode in MODES:
        hooks[f"on_{mode}_batch_begin"] = functools.partial(_begin_batch, mode)
        hooks[f"on_{mode}_batch_end"] = functools.partial(_end_batch, mode)
    for event, hook in hooks.items():
        _hook_event(Patch(undo, owner, event), sessions, hook)


def follow_fit(
    sessions: Sessions, original: Function, model: Any, /, *args: Any, **kwargs: Any
) -> Any:
    try:
        if (session := sessions.get(id(model))) and not session.fitting:
            session.begin_fit()
        return original(model, *args, **kwargs)
    finally:
        if session := sessions.get(id(model)):
            session.end_fit()


def _hook_event(event: Patch, sessions: Sessions, hook: Function) -> None:
    """It calls `hook(session, send)`, where `send` runs the callbacks and returns their seconds."""
    original = event.original

    @functools.wraps(original)
    def dispatch(callbacks: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (session := sessions.get(id(callbacks.model))) is None or event.is_buried:
            return original(callbacks, *args, **kwargs)

        def send() -> float:
            start, nested = perf_counter(), session.in_callbacks
            try:
                session.in_callbacks = True
                original(callbacks, *args, **kwargs)
            finally:
                session.in_callbacks = nested
            return perf_counter() - start

        return hook(session, send)

    event.apply(dispatch)


def _begin_epoch(session: KerasSession, send: Function) -> None:
    session.journal.lifecycle.begin("epoch")
    session.epoch_callback_seconds = send()
    session.journal.lifecycle.begin("train")


def _end_epoch(session: KerasSession, send: Function) -> None:
    session.journal.lifecycle.end("train")
    session.journal.batches.add_epoch(session.epoch_callback_seconds + send())
    session.journal.lifecycle.end("epoch")


def _begin_validation(session: KerasSession, send: Function) -> None:
    if session.fitting and not session.in_callbacks:  # a callback's own `evaluate` is its time
        session.journal.lifecycle.begin("valid")
        session.validating = True
    send()


def _end_validation(session: KerasSession, send: Function) -> None:
    send()
    session.journal.lifecycle.end("valid")
    session.validating = False


def _begin_batch(mode: Mode, session: KerasSession, send: Function) -> None:
    start, seconds = perf_counter(), send()
    in_fit = session.fitting if mode == "train" else mode == "test" and session.validating
    session.batches[mode] = (start, seconds, in_fit)


def _end_batch(mode: Mode, session: KerasSession, send: Function) -> None:
    begun, seconds, in_fit = session.batches.pop(mode, (0.0, 0.0, False))
    callback_seconds = (seconds + send()) / session.steps_per_execution
    session.journal.batches.add(
        (mode, callback_seconds, perf_counter() - begun if in_fit else None)
    )
