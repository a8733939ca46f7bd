"""Follow `fit`, `evaluate` and `predict` by their callbacks' events, and time the callbacks."""

from __future__ import annotations

import functools
import threading
from contextlib import ExitStack
from time import perf_counter
from typing import Any

from layerclock._frameworks.keras.library import KerasLibrary, leaves_of
from layerclock._frameworks.keras.session import Batch, KerasSession, Sessions
from layerclock._frameworks.patching import Function, Patch, patch
from layerclock._model.activity import IDLE
from layerclock._model.records import MODES, Mode
from layerclock._runtime.registry import guarded

LOOPS: dict[str, Mode] = {"fit": "train", "evaluate": "test", "predict": "predict"}


class _Waiting(threading.local):
    seconds = 0.0  # in all, for the results of steps


_waiting = _Waiting()


def install(undo: ExitStack, library: KerasLibrary, sessions: Sessions) -> None:
    for method, mode in LOOPS.items():
        patch(undo, library.trainer, method, functools.partial(follow_loop, mode, sessions))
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
        _hook_event(Patch(undo, owner, event), library, sessions, hook)


def read_logs(original: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Before it calls a callback, Keras waits for the step. That time is not the callback's."""
    start = perf_counter() - _waiting.seconds
    try:
        return original(*args, **kwargs)
    finally:
        _waiting.seconds = perf_counter() - start


def follow_loop(
    mode: Mode, sessions: Sessions, original: Function, model: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """A callback may instrument the model, or remove that, while the loop runs."""
    outer = IDLE
    try:
        if (session := sessions.get(id(model))) and mode != "train":
            # Validation begins with its event. Before that, Keras frees the epoch's iterator.
            is_validation = mode == "test" and session.fitting and not session.in_callbacks
            begin = session.activities.begin_loop
            outer = session.activities.begin("between") if is_validation else begin(mode)
            session.uncounted[mode] = 0
        elif session and not session.fitting:
            session.begin_fit()
        result = original(model, *args, **kwargs)
        if mode == "predict" and session:
            _count_predictions(session, result)
        return result
    finally:
        if (session := sessions.get(id(model))) and mode != "train":
            session.activities.resume(outer)
        elif session:
            session.end_fit()


@guarded
def _count_predictions(session: KerasSession, outputs: Any) -> None:
    if shape := getattr(next(leaves_of(outputs), None), "shape", None):
        session.count_samples("predict", shape[0])


_count_samples = guarded(KerasSession.count_samples)


def _hook_event(event: Patch, library: KerasLibrary, sessions: Sessions, hook: Function) -> None:
    """It calls `hook(session, send, *the event's arguments)`.

    `send` runs the callbacks and returns their seconds.
    """
    original = event.original

    @functools.wraps(original)
    def dispatch(callbacks: Any, /, *args: Any, **kwargs: Any) -> Any:
        session = sessions.get(id(library.model_of(callbacks)))
        if not isinstance(session, KerasSession) or event.is_buried:
            return original(callbacks, *args, **kwargs)

        def send() -> float:
            nested, outer = session.in_callbacks, session.activities.begin("callbacks")
            try:
                session.in_callbacks, start = True, perf_counter() - _waiting.seconds
                original(callbacks, *args, **kwargs)
                return perf_counter() - _waiting.seconds - start
            finally:
                session.in_callbacks = nested
                session.activities.resume(outer)

        return hook(session, send, *args, **kwargs)

    event.apply(dispatch)


def _begin_epoch(session: KerasSession, send: Function, *_: Any, **__: Any) -> None:
    session.journal.lifecycle.begin("epoch")
    session.epoch_callback_seconds = send()
    session.journal.lifecycle.begin("train")


def _end_epoch(session: KerasSession, send: Function, *_: Any, **__: Any) -> None:
    session.journal.lifecycle.end("train")
    _count_samples(session, "train")
    session.journal.batches.add_epoch(session.epoch_callback_seconds + send())
    session.journal.lifecycle.end("epoch")


def _begin_validation(session: KerasSession, send: Function, *_: Any, **__: Any) -> None:
    if session.fitting and not session.in_callbacks:  # a callback's own `evaluate` is its time
        session.journal.lifecycle.begin("valid")
        session.validating = True
        if session.activities.loop == "train":
            session.activities.begin_loop("test")
    _count_samples(session, "train")  # before `evaluate` resets the metrics
    send()


def _end_validation(session: KerasSession, send: Function, *_: Any, **__: Any) -> None:
    _count_samples(session, "test")
    send()
    session.journal.lifecycle.end("valid")
    session.validating = False


def _begin_batch(
    mode: Mode, session: KerasSession, send: Function, batch: int, logs: Any = None
) -> None:
    start, seconds = perf_counter(), send()
    in_fit = session.fitting if mode == "train" else mode == "test" and session.validating
    session.batches[mode] = Batch(batch, start, seconds, in_fit)


def _end_batch(
    mode: Mode, session: KerasSession, send: Function, batch: int, logs: Any = None
) -> None:
    first, begun, seconds, in_fit = session.batches.pop(mode, Batch(batch))
    session.steps_done[mode] += batch - first + 1 if type(batch) is type(first) is int else 1
    session.uncounted[mode] += 1
    callback_seconds = (seconds + send()) / session.steps_per_execution
    session.journal.batches.add(
        (mode, callback_seconds, perf_counter() - begun if in_fit else None)
    )
