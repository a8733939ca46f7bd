"""Follow `fit` through the events that it sends to its callbacks, and time those callbacks."""

from __future__ import annotations

import functools
import time
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import keras

from layerclock._results.sites import MODES, Mode
from layerclock._tensorflow import private_keras
from layerclock._tensorflow.patching import Function, patch
from layerclock._tensorflow.session import Session, sessions

BATCH_SPANS: Mapping[Mode, str] = {"train": "train_batch", "test": "valid_batch"}


def install(undo: ExitStack) -> None:
    private_keras.hook_fit(undo, _fit)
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
        patch(undo, keras.callbacks.CallbackList, event, functools.partial(_dispatch, hook))


def begin_fit(session: Session) -> None:
    session.fitting = True
    session.journal.lifecycle.begin("fit")


def join_batch(session: Session) -> None:
    """For a model that is instrumented when a batch of a `fit` has already begun."""
    session.fitting = True
    session.journal.lifecycle.begin("train_batch")


def end_fit(session: Session) -> None:
    session.fitting = False
    session.journal.lifecycle.end("fit")


def _fit(original: Function, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    try:
        if session := sessions.get(id(model)):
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
        start, nested = time.perf_counter(), session.in_callbacks
        try:
            session.in_callbacks = True
            original(callbacks, *args, **kwargs)
        finally:
            session.in_callbacks = nested
        return time.perf_counter() - start

    hook(session, send)


def _begin_epoch(session: Session, send: Function) -> None:
    session.journal.lifecycle.begin("epoch")
    session.callback_seconds["epoch"] = send()
    session.journal.lifecycle.begin("train")


def _end_epoch(session: Session, send: Function) -> None:
    session.journal.lifecycle.end("train")
    seconds = session.callback_seconds.pop("epoch", 0.0) + send()
    session.journal.callbacks.add(("train", "epoch"), seconds)
    session.journal.lifecycle.end("epoch")


def _begin_validation(session: Session, send: Function) -> None:
    if session.fitting and not session.in_callbacks:  # a callback's own `evaluate` is its time
        session.journal.lifecycle.begin("valid")
    send()


def _end_validation(session: Session, send: Function) -> None:
    send()
    session.journal.lifecycle.end("valid")


def _begin_batch(mode: Mode, session: Session, send: Function) -> None:
    lifecycle = session.journal.lifecycle
    if (mode == "train" and session.fitting) or (mode == "test" and lifecycle.is_open("valid")):
        lifecycle.begin(BATCH_SPANS[mode])
    session.callback_seconds[mode] = send()


def _end_batch(mode: Mode, session: Session, send: Function) -> None:
    seconds = session.callback_seconds.pop(mode, 0.0) + send()
    steps = getattr(session.tree.root.layer(), "steps_per_execution", 1)
    session.journal.callbacks.add((mode, "batch"), seconds / steps)
    session.journal.lifecycle.end(BATCH_SPANS.get(mode, ""))
