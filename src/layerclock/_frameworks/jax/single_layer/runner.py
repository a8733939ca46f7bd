"""The `LayerRunner` of JAX, which takes both modules and Keras layers."""

from __future__ import annotations

import importlib
import inspect
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from layerclock._frameworks.constructors import Constructors
from layerclock._frameworks.jax.modules.reading import Reading, is_module, library_of
from layerclock._frameworks.jax.single_layer import pure_functions
from layerclock._frameworks.jax.single_layer.bench import LayerBench
from layerclock._frameworks.keras.library import libraries
from layerclock._frameworks.keras.single_layer.runner import KerasRunner
from layerclock._microbench.runner import Bench, Settings

_INPUT_SIZES = ("in_features", "in_channels", "in_size", "num_features")
# Initialisers and random keys say nothing of a layer's cost.
_NOT_KEPT = ("rngs", "key", "parent", "dtype", "param_dtype", "precision")


_CONSTRUCTORS = Constructors(
    lambda name: name in _NOT_KEPT or name.endswith(("_init", "_metadata")),
    is_module,
    is_weight=lambda value: hasattr(value, "shape"),
)


class Runner(KerasRunner):
    executions = ("xla",)
    misfits = (ValueError, TypeError)

    def bench(
        self, undo: ExitStack, layer: Any, changes: Mapping[str, Any], settings: Settings
    ) -> Bench:
        if libraries.of(layer):
            return super().bench(undo, layer, changes, settings)
        self.check_execution(settings)
        dtype = self._dtype_or_policy(settings.dtype) if settings.dtype else None
        usual = "int32" if _vocabulary_of(layer) else "float32"
        inputs = self._generated(settings.input_shape, layer, dtype or usual)
        made = self._fitted(layer, changes, jax.tree.leaves(inputs)[0].shape)
        return self.start(undo, made, inputs, settings)

    def start(self, undo: ExitStack, layer: Any, inputs: Any, settings: Settings) -> Bench:
        pure = pure_functions.of(undo, layer, inputs, settings.training)
        dtype = jax.tree.leaves(inputs)[0].dtype
        if libraries.of(layer):
            return LayerBench(undo, layer, layer.name, pure, inputs, settings)
        if settings.dtype and jnp.issubdtype(dtype, jnp.floating):
            pure = pure._replace(weights=jax.tree.map(lambda x: x.astype(dtype), pure.weights))
        return LayerBench(undo, layer, type(layer).__name__, pure, inputs, settings)

    def check_arguments(self, layer: Any, names: list[str]) -> None:
        (super().check_arguments if libraries.of(layer) else _CONSTRUCTORS.check)(layer, names)

    def usual_shape(self, layer: Any) -> Any:
        if libraries.of(layer):
            return super().usual_shape(layer)
        raise ValueError("A module does not know the shape of its input. Pass input_shape.")

    def is_channels_first(self, layer: Any) -> bool:
        """As Equinox has its convolutions and pools."""
        if libraries.of(layer) or library_of(layer) != "equinox":
            return bool(libraries.of(layer)) and super().is_channels_first(layer)
        return any(hasattr(x, "num_spatial_dims") for _, x in Reading(layer).modules.values())

    def as_tensor(self, values: Any, dtype: str | None = None) -> Any:
        return jnp.asarray(values, dtype)

    def dtype_name(self, dtype: Any) -> str:
        return str(jnp.dtype(dtype).name)

    def random_values(self, shape: tuple[int, ...], dtype: str, layer: Any) -> Any:
        if not libraries.of(layer) and (count := _vocabulary_of(layer)) and "int" in dtype:
            return jnp.asarray(np.random.default_rng(0).integers(count, size=shape), dtype)
        return super().random_values(shape, dtype, layer)

    def _fitted(self, layer: Any, changes: Mapping[str, Any], shape: tuple[int, ...]) -> Any:
        """`layer` itself, unless it must change or its weights do not fit this input."""
        if library_of(layer) == "flax.linen":  # which makes its weights for the input
            return layer.clone(**changes)
        channels = shape[1 if self.is_channels_first(layer) else -1]
        for name in _CONSTRUCTORS.parameters(layer).keys() & _INPUT_SIZES:
            if type(size := getattr(layer, name, None)) is int and size != channels:
                changes = {name: channels, **changes}
        if not changes:
            return layer
        arguments = _CONSTRUCTORS.arguments(layer, changes)
        for name in inspect.signature(type(layer).__init__).parameters.keys() & _NOT_KEPT:
            if name == "key":
                arguments[name] = jax.random.key(0)
            elif name == "rngs":
                arguments[name] = importlib.import_module("flax.nnx").Rngs(0)
            elif hasattr(layer, name):
                arguments[name] = getattr(layer, name)
        return type(layer)(**arguments)


def _vocabulary_of(layer: Any) -> int:
    """The number of ids that it looks up, or 0 if it is no embedding."""
    return int(vars(layer).get("num_embeddings", 0))
