"""What a Keras layer is made of. Paths come from here, so they are the same on every backend."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

from layerclock._frameworks.keras.library import libraries
from layerclock._runtime.layer_node import LayerNode
from layerclock._runtime.weights import Weight, bytes_of


def name_of(model: Any) -> str:
    return str(model.name)


def is_built(model: Any) -> bool:
    return bool(model.built)


def named_parts(holder: Any) -> list[tuple[str, Any]]:
    return named(library.parts_of(holder)) if (library := libraries.of(holder)) else []


def named(parts: Iterable[Any]) -> list[tuple[str, Any]]:
    """An input computes nothing, so it has no row."""
    inputs = tuple(library.module.layers.InputLayer for library in libraries)
    return [(part.name, part) for part in parts if not isinstance(part, inputs)]


def still_holds(holder: Any, name: str, layer: Any) -> bool:
    """A layer has its name from itself, so no change to its holder renames it."""
    return True


def is_leaf(layer: Any) -> bool:
    return (library := libraries.of(layer)) is not None and library.is_leaf(layer)


def count_params(holder: Any) -> int:
    return size_of(library.weights_of(holder)) if (library := libraries.of(holder)) else 0


def size_of(weights: Iterable[Any]) -> int:
    """It reads only shapes. During a `fit` on JAX, the weights have no values."""
    unique = {id(weight): weight for weight in weights}
    return sum(math.prod(size or 0 for size in weight.shape) for weight in unique.values())


def weights_in(holder: Any) -> list[Weight]:
    return (
        described(library.weights_of(holder), holder) if (library := libraries.of(holder)) else []
    )


def described(weights: Iterable[Any], holder: Any) -> list[Weight]:
    """In `tf_keras`, the weights of a frozen layer do not know that they are."""
    may_train = getattr(holder, "trainable", True)
    return [
        Weight.of(id(each), bytes_of(each.shape, each.dtype), may_train and each.trainable)
        for each in weights
    ]


def caveat_for(node: LayerNode) -> str | None:
    return None
