"""Turn what a user says of a layer's input into tensors, and into the arguments of a call."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping
from numbers import Integral
from typing import Any

import numpy as np
import tensorflow as tf

from layerclock._frameworks.keras.library import libraries


def as_tensors(batch: Any) -> Any:
    if isinstance(batch, tf.data.Dataset | Iterator) or hasattr(batch, "on_epoch_end"):
        raise TypeError(
            f"Pass one batch, not a {type(batch).__name__}: x, y = next(iter(dataset)) gives one."
        )
    if isinstance(batch, list | tuple) and not any(map(_is_array, tf.nest.flatten(batch))):
        batch = np.asarray(batch)
    return tf.nest.map_structure(_as_tensor, batch)


def _is_array(value: Any) -> bool:
    return bool(tf.is_tensor(value)) or (hasattr(value, "__array__") and np.ndim(value) > 0)


def _as_tensor(value: Any) -> Any:
    if value is None or tf.is_tensor(value):
        return value
    array = np.asarray(value)
    return tf.constant(array, tf.float32 if array.dtype == np.float64 else None)  # as `fit` does


def is_shape(value: Any) -> bool:
    return isinstance(value, tf.TensorShape) or (
        isinstance(value, list | tuple)
        and all(size is None or isinstance(size, Integral) for size in value)
    )


def map_shapes(function: Any, given: Any) -> Any:
    """Apply `function` to each shape in a structure of shapes and example tensors."""
    if is_shape(given):
        return function(tuple(given))
    if isinstance(given, Mapping):
        return {key: map_shapes(function, value) for key, value in given.items()}
    if isinstance(given, list | tuple):
        return [map_shapes(function, value) for value in given]
    if _is_array(given) and not hasattr(given, "_keras_history"):
        return _as_tensor(given)
    raise TypeError(
        f"input_shape takes a shape such as (32, 28, 28, 3), a tensor, or a list or dict of "
        f"those, not {given!r}."
    )


def generated(given: Any, layer: Any, dtype: str) -> Any:
    """Random values for each shape."""

    def values(shape: tuple[Any, ...]) -> Any:
        if not shape or any(size is None or size < 1 for size in shape):
            raise ValueError(
                f"input_shape is {shape}. Give every size as 1 or more, the batch size included."
            )
        return random_values(shape, dtype, layer)

    return map_shapes(values, given)


def random_values(shape: tuple[int, ...], dtype: str, layer: Any) -> Any:
    """What `layer` can take. Keras lets floats hold an embedding's ids too."""
    if dtype == "string":
        return tf.fill(shape, "text")
    generator, ids = np.random.default_rng(0), _smallest_vocabulary(layer)
    if "float" in dtype and not ids:
        return tf.cast(generator.standard_normal(shape, np.float32), dtype)
    return tf.cast(generator.integers(ids or 2, size=shape), dtype)


def _smallest_vocabulary(layer: Any) -> int:
    """That of the embeddings in `layer`; 0 if it has none."""
    if (library := libraries.of(layer)) is None:
        return 0
    embeddings = (
        e for e in library.with_sublayers(layer) if isinstance(e, library.module.layers.Embedding)
    )
    return int(min((each.input_dim for each in embeddings), default=0))


def usual_dtype(layer: Any) -> str:
    if (library := libraries.of(layer)) is None:
        return "float32"
    if isinstance(layer, library.module.layers.Embedding):
        return "int32"
    declared = getattr(layer, "inputs", None) if isinstance(layer, library.module.Model) else None
    return str(tf.as_dtype(declared[0].dtype if declared else layer.compute_dtype).name)


def usual_shape(layer: Any) -> Any:
    """The shape, or tuple of shapes, that a built layer was made for."""
    shapes = library.built_input_shapes(layer) if (library := libraries.of(layer)) else []
    if not shapes:
        raise ValueError(f"{layer.name!r} has no input shape of its own yet. Pass input_shape.")
    return tuple(shapes[0] if len(shapes) == 1 else shapes)


def as_arguments(layer: Any, inputs: Any) -> tuple[list[Any], dict[str, Any]]:
    """Attention takes `query, value`, while Add takes one list and a model one dict."""
    parameters = _parameters(layer)
    required = [
        each
        for each in parameters.values()
        if each.default is each.empty and each.kind is each.POSITIONAL_OR_KEYWORD
        if each.name != "training"
    ]
    if isinstance(inputs, list) and len(required) > 1:
        return inputs, {}
    if isinstance(inputs, dict) and inputs.keys() <= parameters.keys():
        return [], inputs
    return [inputs], {}


def training_flag(layer: Any, training: bool) -> dict[str, bool]:
    """Keras hands the flag down to children even where `call` does not name it."""
    return (
        {"training": training} if hasattr(layer, "call") or "training" in _parameters(layer) else {}
    )


def _parameters(layer: Any) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(getattr(layer, "call", None) or layer.__call__).parameters
