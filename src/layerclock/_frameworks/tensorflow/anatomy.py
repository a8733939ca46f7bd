"""What `tf.Module`s are made of, and the Keras layers that they hold."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from layerclock._frameworks.keras import anatomy as keras_anatomy
from layerclock._frameworks.keras.library import libraries
from layerclock._frameworks.tensorflow import private_tf
from layerclock._runtime.layer_node import LayerNode
from layerclock._runtime.weights import Weight

name_of = keras_anatomy.name_of
still_holds = keras_anatomy.still_holds
is_leaf = keras_anatomy.is_leaf


def is_plain_module(layer: Any) -> bool:
    """A layer of `tf_keras` is a `tf.Module` too."""
    return isinstance(layer, tf.Module) and libraries.of(layer) is None


def is_built(model: Any) -> bool:
    return keras_anatomy.is_built(model) if libraries.of(model) else bool(model.variables)


def named_parts(holder: Any) -> list[tuple[str, Any]]:
    if libraries.of(holder):
        return keras_anatomy.named_parts(holder)
    return keras_anatomy.named(_layers_held_by(holder, tf.Module))


def weights_of(holder: Any) -> list[Any]:
    if library := libraries.of(holder):
        return library.weights_of(holder)
    layers = _layers_held_by(holder, recursive=True)
    return [*getattr(holder, "variables", ()), *(w for layer in layers for w in weights_of(layer))]


def count_params(holder: Any) -> int:
    return keras_anatomy.size_of(weights_of(holder))


def weights_in(holder: Any) -> list[Weight]:
    return keras_anatomy.described(weights_of(holder), holder)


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
