"""Every private Keras name that layerclock uses."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

import keras
from keras.src.backend.common import any_symbolic_tensors, global_state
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


# Running a layer apart from its training


def library_of(layer: Any) -> Any:
    return keras


def has_own_train_step(model: Any) -> bool:
    return isinstance(model, keras.Model) and type(model).train_step is not Trainer.train_step


def state_of(holder: Any) -> list[Any]:
    """The `tf.Variable`s of anything of Keras's that has some."""
    if isinstance(holder, keras.random.SeedGenerator):
        variables = [holder.state]
    elif isinstance(holder, keras.Layer | keras.Metric | BaseOptimizer):
        variables = holder.variables
    else:
        variables = [holder] if isinstance(holder, keras.Variable) else []
    return [each._value for each in variables if each._value is not None]


def global_seeds() -> Any:
    """The generator behind `keras.random` calls that name none. None until it has been used."""
    return global_state.get_global_attribute("global_seed_generator")


def pending_losses(layer: Any) -> list[Any]:
    """The collections that `add_loss` fills."""
    return [layer._losses, layer._loss_ids] if isinstance(layer, keras.Layer) else []


def _with_sublayers(layer: Any) -> list[Any]:
    return list(layer._flatten_layers()) if hasattr(layer, "_flatten_layers") else []


def smallest_vocabulary(layer: Any) -> int:
    """That of the embeddings in `layer`; 0 if it has none."""
    embeddings = (e for e in _with_sublayers(layer) if isinstance(e, keras.layers.Embedding))
    return int(min((each.input_dim for each in embeddings), default=0))


def input_dtype_of(layer: Any) -> str:
    if isinstance(layer, keras.layers.Embedding):
        return "int32"
    declared = getattr(layer, "inputs", None) if isinstance(layer, keras.Model) else None
    dtype = declared[0].dtype if declared else getattr(layer, "compute_dtype", None)
    return str(dtype or "float32")


def built_input_shape(layer: Any) -> Any:
    """A shape, a tuple of shapes or a dict of them. None if it is not known."""
    shapes = getattr(layer, "_build_shapes_dict", None) or {}
    if nodes := getattr(layer, "_inbound_nodes", None):
        given = [tuple(tensor.shape) for tensor in nodes[0].input_tensors]
        if isinstance(layer, keras.Function):
            given = [tuple(tensor.shape) for tensor in layer.inputs]
    else:
        given = [shape for shape in shapes.values() if shape is not None]
    single = given[0] if len(given) == 1 else given
    return tuple(single) if isinstance(single, list) and single else single or None


def knowing_classes_in(layer: Any) -> Any:
    """A scope in which a config may name the custom layers that `layer` holds."""
    classes = {type(each).__name__: type(each) for each in _with_sublayers(layer)}
    return keras.utils.custom_object_scope(classes)
