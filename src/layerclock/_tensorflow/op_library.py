"""Load the compiled marker op into TensorFlow."""

from __future__ import annotations

import ctypes
import threading
from functools import cache
from typing import Any

import tensorflow as tf

from layerclock import _core
from layerclock._errors import LayerclockError, gist
from layerclock._tensorflow import op_cache

MARKER = "LayerclockMark"

_loading = threading.Lock()


def load() -> ctypes.CDLL:
    """Register the op and its gradient, and connect it to the recorder."""
    with _loading:
        return _load()


@cache
def _load() -> ctypes.CDLL:
    _ops()
    tf.RegisterGradient(MARKER)(_pass_gradients_through)
    library = ctypes.CDLL(_path())
    library.layerclock_xla_needs_constant.restype = ctypes.c_bool
    library.layerclock_profiler_span.restype = None
    library.layerclock_profiler_span.argtypes = [ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64]
    library.layerclock_attach.restype = None
    library.layerclock_attach(ctypes.c_void_p(_core.API_ADDRESS))
    return library


def mark(token: Any, stamps: list[int], passed: Any = (), awaited: Any = ()) -> Any:
    """Call the op from Python."""
    load()
    return _ops().layerclock_mark(token, passed, awaited, stamps)


@cache
def _path() -> str:
    return str(op_cache.obtain())


@cache
def _ops() -> Any:
    try:
        return tf.load_op_library(_path())
    except tf.errors.OpError as error:
        raise LayerclockError(
            f"TensorFlow refused the marker op {_path()!r} ({gist(error)}). Delete that file, and "
            "run `layerclock build`."
        ) from error


@cache
def xla_needs_constant(op_type: str, argument: str) -> bool:
    return bool(load().layerclock_xla_needs_constant(op_type.encode(), argument.encode()))


def _pass_gradients_through(op: Any, _token: Any, *gradients: Any) -> list[Any]:
    """A marker is the identity on the tensors that it passes, and ignores those that it awaits."""
    return [None, *gradients, *[None] * len(op.get_attr("Tawaited"))]
