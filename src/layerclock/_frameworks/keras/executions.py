"""The ways in which Keras can run its steps on each backend."""

from __future__ import annotations

from typing import Any

from layerclock._frameworks.versions import keras_backend
from layerclock._model.records import Execution

_EAGER, _COMPILED = {"run_eagerly": True, "jit_compile": False}, {"jit_compile": True}
_OPTIONS: dict[str, dict[Execution, dict[str, bool]]] = {
    "tensorflow": {"eager": _EAGER, "graph": {"jit_compile": False}, "xla": _COMPILED},
    "jax": {"eager": _EAGER, "xla": _COMPILED},
    "torch": {"eager": _EAGER, "inductor": _COMPILED},
}


def compile_options(module: Any, execution: Execution | None) -> dict[str, bool]:
    """The arguments of `Model.compile` in `keras` or `tf_keras`. With None, Keras chooses."""
    known = _OPTIONS[backend := keras_backend(module)]
    if execution is not None and execution not in known:
        raise ValueError(f"Keras on {backend} has no execution {execution!r}. Leave it out.")
    return {} if execution is None else known[execution]
