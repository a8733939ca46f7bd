"""Load the compiled marker op into TensorFlow, and register its gradient."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import tensorflow as tf

from layerclock import _core
from layerclock._errors import LayerclockError, gist
from layerclock._frameworks.tensorflow.op import op_cache
from layerclock._locks import new_lock

MARKER = "LayerclockMark"

_loading = new_lock()


def load() -> Any:
    """Register the op and its gradient, and connect it to the recorder. Return the C library."""
    with _loading:
        return _load()


@cache
def _load() -> Any:
    path = str(op_cache.obtain())
    try:
        ops = tf.load_op_library(path)
    except tf.errors.OpError as error:
        raise LayerclockError(
            f"TensorFlow refused the marker op {path!r} ({gist(error)}). Delete that file, and "
            "run `layerclock build`."
        ) from error
    tf.RegisterGradient(MARKER)(_mirror_marker)
    library: Any = ctypes.CDLL(path)
    library.op = ops.layerclock_mark
    library.layerclock_xla_needs_constant.restype = ctypes.c_bool
    library.layerclock_profiler_span.restype = None
    library.layerclock_profiler_span.argtypes = [ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64]
    library.layerclock_attach.restype = None
    library.layerclock_attach(ctypes.c_void_p(_core.API_ADDRESS))
    return library


def mark(
    token: Any, stamps: list[int], passed: Any = (), awaited: Any = (), eager: bool = False
) -> Any:
    """Call the op from Python. With `eager`, its records say that the step runs op by op."""
    return load().op(token, passed, awaited, stamps, eager)


@cache
def xla_needs_constant(op_type: str, argument: str) -> bool:
    return bool(load().layerclock_xla_needs_constant(op_type.encode(), argument.encode()))


class StageMarker(NamedTuple):
    """The op of `layerclock.mark` as its gradient sees it.

    What its mirror image must write depends on the step in which it is differentiated.
    """

    mirror: Callable[[list[Any]], list[Any]]


def carries_gradient(tensor: Any) -> bool:
    return bool(tensor.dtype.is_floating or tensor.dtype.is_complex)


def _mirror_marker(op: Any, _token: Any, *gradients: Any) -> list[Any]:
    """The gradient of a marker is a marker on the gradients. Each keeps its value and its kind."""
    values = {
        index: each.values if isinstance(each, tf.IndexedSlices) else each
        for index, each in enumerate(gradients)
        if each is not None and carries_gradient(each)
    }
    if isinstance(op, StageMarker):
        passed, awaited = op.mirror(list(values.values())), 0
    else:
        stamps = op.get_attr("stamps")
        backwards = [n for i in reversed(range(0, len(stamps), 3)) for n in stamps[i : i + 3]]
        passed = mark(op.outputs[0], backwards, list(values.values()), (), op.get_attr("eager"))[1]
        awaited = len(op.get_attr("Tawaited"))
    results = list(gradients)
    for index, tensor in zip(values, passed, strict=True):
        if isinstance(sparse := results[index], tf.IndexedSlices):
            tensor = tf.IndexedSlices(tensor, sparse.indices, sparse.dense_shape)
        results[index] = tensor
    return [None, *results, *[None] * awaited]
