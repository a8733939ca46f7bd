"""Follow `fit` through the events that it sends to its callbacks, and time those callbacks."""

from __future__ import annotations

import functools
from contextlib import ExitStack
from time import perf_counter
from typing import Any

from layerclock._frameworks.keras.library import KerasLibrary
from layerclock._frameworks.keras.session import KerasSession, Sessions
from layerclock._frameworks.patching import Function, patch, replace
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
        for end, timing in (("begin", _timing_batch_begin), ("end", _timing_batch_end)):
            event = f"on_{mode}_batch_{end}"
            replace(undo, owner, event, timing(sessions, mode, vars(owner)[event]))
    for event, hook in hooks.items():
        patch(undo, owner, event, functools.partial(_dispatch, sessions, hook))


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


def _dispatch(
    sessions: Sessions,
    hook: Function,
    original: Function,
    callbacks: Any,
    /,
    *args: Any,
    **kwargs: Any,
) -> None:
    """Call `hook(session, send)`, where `send` runs the callbacks and returns their seconds."""

    session = sessions.get(id(callbacks.model))
    if session is None:
        original(callbacks, *args, **kwargs)
        return

    def send() -> float:
        start, nested = perf_counter(), session.in_callbacks
        try:
            session.in_callbacks = True
            original(callbacks, *args, **kwargs)
        finally:
            session.in_callbacks = nested
        return perf_counter() - start

    hook(session, send)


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


# The next two run for every batch, timed or not, so each is one flat function.


def _timing_batch_begin(sessions: Sessions, mode: Mode, original: Function) -> Function:
    @functools.wraps(original)
    def begin_batch(callbacks: Any, /, *args: Any, **kwargs: Any) -> Any:
        session = sessions.get(id(callbacks.model))
        if session is None:
            return original(callbacks, *args, **kwargs)
        start, nested = perf_counter(), session.in_callbacks
        try:
            session.in_callbacks = True
            original(callbacks, *args, **kwargs)
        finally:
            session.in_callbacks = nested
        in_fit = session.fitting if mode == "train" else mode == "test" and session.validating
        session.batches[mode] = (start, perf_counter() - start, in_fit)
        return None

    return begin_batch


def _timing_batch_end(sessions: Sessions, mode: Mode, original: Function) -> Function:
    @functools.wraps(original)
    def end_batch(callbacks: Any, /, *args: Any, **kwargs: Any) -> Any:
        session = sessions.get(id(callbacks.model))
        if session is None:
            return original(callbacks, *args, **kwargs)
        start, nested = perf_counter(), session.in_callbacks
        begun, seconds, in_fit = session.batches.pop(mode, (start, 0.0, False))
        try:
            session.in_callbacks = True
            original(callbacks, *args, **kwargs)
        finally:
            session.in_callbacks = nested
        end = perf_counter()
        callback_seconds = (seconds + end - start) / session.steps_per_execution
        session.journal.batches.add((mode, callback_seconds, end - begun if in_fit else None))
        return None

    return end_batch
