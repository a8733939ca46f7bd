"""Every private Keras name that layerclock uses."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

import keras
from keras.src.backend.common import any_symbolic_tensors, in_symbolic_scope
from keras.src.backend.tensorflow.trainer import Trainer

from layerclock._tensorflow.patching import Function, patch


def is_symbolic(args: Any, kwargs: Any) -> bool:
    """Whether a call only works out shapes."""
    return bool(in_symbolic_scope() or any_symbolic_tensors(args, kwargs))


def is_graph_node(operation: Any) -> bool:
    """Whether an operation such as `x + y` is part of a functional model."""
    return bool(getattr(operation, "_inbound_nodes", None))


def parts_of(layer: Any) -> list[Any]:
    """The layers and operations that `layer` holds directly."""
    if isinstance(layer, keras.Function):
        return [*layer.operations, *layer._layers]
    if isinstance(layer, keras.Sequential):
        return list(layer.layers)
    return list(getattr(layer, "_layers", ()))


def hook_step_function_makers(undo: ExitStack, mode: str, hook: Function) -> None:
    """`hook(original, model, ...)` sets `model.{mode}_function`."""
    patch(undo, Trainer, f"make_{mode}_function", hook)


def hook_single_steps(undo: ExitStack, hook: Function) -> None:
    """`hook(original, model, step)` returns the function that runs one step on one batch."""
    patch(undo, Trainer, "_autoconvert_optionals", hook)
