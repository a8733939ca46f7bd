"""Load the compiled marker op into TensorFlow."""

from __future__ import annotations

import ctypes
import json
from functools import cache
from pathlib import Path
from typing import Any

import tensorflow as tf

from layerclock import _core
from layerclock._errors import LayerclockError

MARKER = "LayerclockMark"

_LIBRARY = Path(_core.__file__).with_name("libmarker_op.so")
_BUILD_FACTS = _LIBRARY.with_name("marker_op.json")


@cache
def load() -> ctypes.CDLL:
    """Register the op and its gradient, and connect it to the recorder."""
    _check_build(json.loads(_BUILD_FACTS.read_text()))
    _ops()
    tf.RegisterGradient(MARKER)(_pass_gradients_through)
    library = ctypes.CDLL(str(_LIBRARY))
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
def _ops() -> Any:
    return tf.load_op_library(str(_LIBRARY))


@cache
def xla_needs_constant(op_type: str, argument: str) -> bool:
    return bool(load().layerclock_xla_needs_constant(op_type.encode(), argument.encode()))


def _check_build(built_for: dict[str, Any]) -> None:
    running = {"tensorflow": tf.__version__, "cxx11_abi": tf.sysconfig.CXX11_ABI_FLAG}
    if built_for != running:
        describe = "TensorFlow {tensorflow} (C++11 ABI {cxx11_abi})".format_map
        raise LayerclockError(
            f"layerclock's marker op was compiled for {describe(built_for)} and cannot be loaded "
            f"into {describe(running)}. Run: pip install tensorflow=={built_for['tensorflow']}"
        )


def _pass_gradients_through(op: Any, _token: Any, *gradients: Any) -> list[Any]:
    """A marker is the identity on the tensors that it passes, and ignores those that it awaits."""
    return [None, *gradients, *[None] * len(op.get_attr("Tawaited"))]
