"""What Keras layers and `tf.Module`s are made of."""

from __future__ import annotations

import math
from typing import Any

import tensorflow as tf

from layerclock._frameworks.keras.library import libraries
from layerclock._frameworks.tensorflow import private_tf
from layerclock._runtime.layer_node import LayerNode


def is_plain_module(layer: Any) -> bool:
    """A layer of `tf_keras` is a `tf.Module` too."""
    return isinstance(layer, tf.Module) and libraries.of(layer) is None


def name_of(model: Any) -> str:
    return str(model.name)


def is_built(model: Any) -> bool:
    return bool(model.built if libraries.of(model) else model.variables)


def named_parts(holder: Any) -> list[tuple[str, Any]]:
    library = libraries.of(holder)
    parts = library.parts_of(holder) if library else _layers_held_by(holder, tf.Module)
    inputs = tuple(library.module.layers.InputLayer for library in libraries)
    return [(part.name, part) for part in parts if not isinstance(part, inputs)]


def still_holds(holder: Any, name: str, layer: Any) -> bool:
    """A layer has its name from itself, so no change to its holder renames it."""
    return True


def is_leaf(layer: Any) -> bool:
    return (library := libraries.of(layer)) is not None and library.is_leaf(layer)


def weights_of(holder: Any) -> list[Any]:
    if library := libraries.of(holder):
        return library.weights_of(holder)
    layers = _layers_held_by(holder, recursive=True)
    return [*getattr(holder, "variables", ()), *(w for layer in layers for w in weights_of(layer))]


def count_params(holder: Any) -> int:
    unique = {id(weight): weight for weight in weights_of(holder)}
    return sum(math.prod(size or 0 for size in weight.shape) for weight in unique.values())


def caveat_for(node: LayerNode) -> str | None:
    """Building a model traces a `call` that is a `tf.function`, and TensorFlow keeps that trace."""
    for above in () if node.called else node.ancestors():
        methods = (getattr(above.layer(), name, None) for name in ("call", "__call__"))
        if any(isinstance(method, private_tf.TfFunction) for method in methods):
            return "did not run, or ran in a tf.function that was traced before instrument()"
    return None


def _layers_held_by(module: Any, *others: type, recursive: bool = False) -> list[Any]:
    kinds = (*others, *(library.module.layers.Layer for library in libraries))
    return private_tf.held_by(module, kinds, recursive)
