"""The size of the batches that a step function fetches inside its graph, where Python sees none.

`tf_keras` and Keras 3.12 do that in every step, and later releases with `steps_per_execution`.
"""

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
from layerclock._frameworks.tensorflow.session import TensorFlowSession, sessions
from layerclock._model.records import Mode

_DEFAULT = 32


def install(undo: ExitStack, library: KerasLibrary) -> None:
    for name, mode in LOOPS.items():
        patch(undo, library.trainer, name, partial(_loop, mode))


def _loop(mode: Mode, original: Function, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (session := sessions.get(id(model))) and session.counting.is_on:
        with suppress(Exception):  # Keras says what is wrong with the arguments
            given = inspect.signature(original).bind(model, *args, **kwargs).arguments
            size, earlier = _size_of(given["x"], given.get("batch_size")), session.counting.data
            if size or earlier.get(mode) != id(given["x"]):  # else keep what has been learned
                _set(session, mode, size)
            earlier[mode] = id(given["x"])
    return original(model, *args, **kwargs)


def _size_of(data: Any, asked: int | None) -> int | None:
    if isinstance(data, tf.data.Dataset):
        return private_tf.batch_size_of(data)
    first = tf.nest.flatten(data)[0]
    return min(asked or _DEFAULT, int(first.shape[0])) if hasattr(first, "shape") else None


def samples_seen(session: TensorFlowSession) -> float:
    library = libraries.of(model := session.model())
    return library.samples_seen(model) if library else 0


def learn_from_run(session: TensorFlowSession, mode: Mode | None, samples_before: float) -> bool:
    """A generator does not tell its size, but Keras counts the samples. False if it has not."""
    size = round((samples_seen(session) - samples_before) / session.steps_per_execution)
    if size > 0:
        _set(session, mode, size)
    return size > 0


def _set(session: TensorFlowSession, mode: Mode | None, size: int | None) -> None:
    size = -(-size // len(session.replicas)) if size else None
    if size is None or size != session.counting.batch_sizes.get(mode):
        session.counting.batch_sizes[mode] = size
        session.counting.resized.add(mode)
