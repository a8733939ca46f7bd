"""With `steps_per_execution`, Python never sees a batch. Take its size from Keras's arguments."""

from __future__ import annotations

import inspect
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import tensorflow as tf

from layerclock._frameworks.keras.library import KerasLibrary, libraries
from layerclock._frameworks.keras.lifecycle_hooks import LOOPS
from layerclock._frameworks.patching import Function, patch
from layerclock._frameworks.tensorflow import private_tf
from layerclock._frameworks.tensorflow.session import sessions
from layerclock._model.records import Mode

_DEFAULT = 32


def install(undo: ExitStack, library: KerasLibrary) -> None:
    for name, mode in LOOPS.items():
        patch(undo, library.trainer, name, partial(_loop, mode))


def _loop(mode: Mode, original: Function, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    session = sessions.get(id(model))
    if session and session.counting.is_on and libraries.steps_per_execution(model) > 1:
        session.counting.batch_sizes[mode] = None
        with suppress(Exception):  # Keras says what is wrong with the arguments
            given = inspect.signature(original).bind(model, *args, **kwargs).arguments
            if size := _size_of(given["x"], given.get("batch_size")):
                session.counting.batch_sizes[mode] = -(-size // len(session.replicas))
    return original(model, *args, **kwargs)


def _size_of(data: Any, asked: int | None) -> int | None:
    if isinstance(data, tf.data.Dataset):
        return private_tf.batch_size_of(data)
    first = tf.nest.flatten(data)[0]
    return min(asked or _DEFAULT, int(first.shape[0])) if hasattr(first, "shape") else None
