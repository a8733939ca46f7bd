"""Follow `fit` through the events that it sends to its callbacks, and time those callbacks."""

from __future__ import annotations

import functools
from contextlib import ExitStack
from time import perf_counter
from typing import Any

from layerclock._frameworks.keras.library import KerasLibrary
from layerclock._frameworks.patching import Function, patch, replace
from layerclock._frameworks.tensorflow.session import Session, sessions
from layerclock._model.records import MODES, Mode


def install(undo: ExitStack, library: KerasLibrary) -> None:
    patch(undo, library.trainer, "fit", follow_fit)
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
            replace(undo, owner, event, timing(mode, vars(owner)[event]))
    for event, hook in hooks.items():
        patch(undo, owner, event, functools.partial(_dispatch, hook))


def begin_fit(session: Session) -> None:
    session.fitting = True
    session.journal.lifecycle.begin("fit")


def join_batch(session: Session) -> None:
    """For a model that is instrumented when a batch of a `fit` has already begun."""
    session.fitting = True
    session.batches["train"] = (perf_counter(), 0.0, True)


def end_fit(session: Session) -> None:
    session.fitting = session.validating = False
    session.batches.clear()
    session.journal.lifecycle.end("fit")


def follow_fit(original: Function, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    try:
        if (session := sessions.get(id(model))) and not session.fitting:
            begin_fit(session)
        return original(model, *args, **kwargs)
    finally:
        if session := sessions.get(id(model)):
            end_fit(session)


def _dispatch(
    hook: Function, original: Function, callbacks: Any, /, *args: Any, **kwargs: Any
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


def _begin_epoch(session: Session, send: Function) -> None:
    session.journal.lifecycle.begin("epoch")
    session.epoch_callback_seconds = send()
    session.journal.lifecycle.begin("train")


def _end_epoch(session: Session, send: Function) -> None:
    session.journal.lifecycle.end("train")
    session.journal.batches.add_epoch(session.epoch_callback_seconds + send())
    session.journal.lifecycle.end("epoch")


def _begin_validation(session: Session, send: Function) -> None:
    if session.fitting and not session.in_callbacks:  # a callback's own `evaluate` is its time
        session.journal.lifecycle.begin("valid")
        session.validating = True
    send()


def _end_validation(session: Session, send: Function) -> None:
    send()
    session.journal.lifecycle.end("valid")
    session.validating = False


# The next two run for every batch, timed or not, so each is one flat function.


def _timing_batch_begin(mode: Mode, original: Function) -> Function:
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


def _timing_batch_end(mode: Mode, original: Function) -> Function:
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
