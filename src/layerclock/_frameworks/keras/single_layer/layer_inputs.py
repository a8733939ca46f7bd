"""What input a Keras layer takes, and how that becomes the arguments of its call."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from numbers import Integral
from typing import Any

import numpy as np

from layerclock._frameworks.keras.library import libraries


def is_shape(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(
        size is None or isinstance(size, Integral) for size in value
    )


def random_array(shape: tuple[int, ...], dtype: str, layer: Any) -> Any:
    """What `layer` can take, once cast to `dtype`. Keras lets floats hold an embedding's ids."""
    if dtype == "string":
        return np.full(shape, "text")
    generator, ids = np.random.default_rng(0), _smallest_vocabulary(layer)
    if "float" in dtype and not ids:
        return generator.standard_normal(shape, np.float32)
    return generator.integers(ids or 2, size=shape).astype("float32" if "float" in dtype else dtype)


def _smallest_vocabulary(layer: Any) -> int:
    """That of the embeddings in `layer`; 0 if it has none."""
    if (library := libraries.of(layer)) is None:
        return 0
    embeddings = (
        e for e in library.with_sublayers(layer) if isinstance(e, library.module.layers.Embedding)
    )
    return int(min((each.input_dim for each in embeddings), default=0))


def usual_dtype(layer: Any) -> Any:
    if (library := libraries.of(layer)) is None:
        return "float32"
    if isinstance(layer, library.module.layers.Embedding):
        return "int32"
    declared = getattr(layer, "inputs", None) if isinstance(layer, library.module.Model) else None
    return declared[0].dtype if declared else layer.compute_dtype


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
