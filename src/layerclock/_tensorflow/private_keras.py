"""Every private Keras name that layerclock uses."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

import keras
from keras.src.backend.common import any_symbolic_tensors
from keras.src.backend.tensorflow.trainer import Trainer
from keras.src.optimizers.base_optimizer import BaseOptimizer
from keras.src.trainers.trainer import BaseTrainer

from layerclock._results.sites import Phase
from layerclock._tensorflow.patching import Function, patch


def is_symbolic(args: Any, kwargs: Any) -> bool:
    """Whether a call only adds to a functional model."""
    return bool(any_symbolic_tensors(args, kwargs))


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


def is_validating(model: Any) -> bool:
    """Whether an `evaluate` is the one that `fit` runs after an epoch."""
    return getattr(model, "_eval_epoch_iterator", None) is not None


def hook_fit(undo: ExitStack, hook: Function) -> None:
    patch(undo, Trainer, "fit", hook)


def phase_methods() -> dict[Phase, list[tuple[type, str]]]:
    """The methods of Keras's own that carry out each phase. Users' overrides run inside them."""
    losses = _definitions(keras.Loss, "__call__")
    metrics = _definitions(keras.Metric, "update_state", "result")
    return {
        "loss": [(BaseTrainer, "_compute_loss"), (BaseTrainer, "compute_loss"), *losses],
        "optimizer": _definitions(BaseOptimizer, "apply", "apply_gradients"),
        "metrics": [(BaseTrainer, "compute_metrics"), *metrics],
    }


def _definitions(base: type, *names: str) -> list[tuple[type, str]]:
    classes: list[Any] = [base]
    for each in classes:
        classes += [sub for sub in each.__subclasses__() if sub not in classes]
    own = [each for each in classes if each.__module__.startswith("keras.")]
    return [(each, name) for each in own for name in names if name in vars(each)]


def hook_single_steps(undo: ExitStack, hook: Function) -> None:
    """`hook(original, model, step)` returns the function that runs one step on one batch."""
    patch(undo, Trainer, "_autoconvert_optionals", hook)
