"""Turn a layer of Keras, Flax or Equinox into a function of its arrays."""

from __future__ import annotations

import importlib
import inspect
from contextlib import ExitStack
from typing import Any

import jax

from layerclock._frameworks.jax.modules.reading import library_of
from layerclock._frameworks.jax.single_layer.bench import Pure
from layerclock._frameworks.keras import anatomy
from layerclock._frameworks.keras.library import libraries
from layerclock._frameworks.keras.restore_state import VariableBackup
from layerclock._frameworks.keras.single_layer.layer_inputs import as_arguments, training_flag


def of(undo: ExitStack, layer: Any, inputs: Any, training: bool) -> Pure:
    if library := libraries.of(layer):
        VariableBackup(undo, library.with_sublayers(layer))
        return _of_keras(layer, inputs, training)
    name = library_of(layer)
    make = {"flax.nnx": _of_nnx, "flax.linen": _of_linen, "equinox": _of_equinox}[name]
    return make(importlib.import_module(name), layer, inputs, training)


def _of_keras(layer: Any, inputs: Any, training: bool) -> Pure:
    flag = training_flag(layer, training)
    if not layer.built:
        args, kwargs = as_arguments(layer, inputs)
        layer(*args, **kwargs)

    def call(weights: Any, state: Any, inputs: Any) -> Any:
        args, kwargs = as_arguments(layer, inputs)
        with importlib.import_module("keras").StatelessScope(
            [*zip(variables, [*weights, *state], strict=True)], collect_losses=True
        ):
            return layer(*args, **kwargs, **flag)

    trained, others = layer.trainable_variables, layer.non_trainable_variables
    variables = [*trained, *others]
    weights, state = ([each.value for each in group] for group in (trained, others))
    return Pure(call, weights, state, anatomy.count_params(layer))


def _of_nnx(nnx: Any, layer: Any, inputs: Any, training: bool) -> Pure:
    copy = nnx.clone(layer)
    (copy.train if training else copy.eval)()
    structure, weights, state = nnx.split(copy, nnx.Param, ...)
    flags = _flags(layer, training)

    def call(weights: Any, state: Any, inputs: Any) -> Any:
        args, kwargs = as_arguments(layer, inputs)
        return nnx.merge(structure, weights, state, copy=True)(*args, **kwargs, **flags)

    return Pure(call, weights, state)


def _of_linen(_: Any, layer: Any, inputs: Any, training: bool) -> Pure:
    layer, key = layer.unbind()[0] if layer.scope else layer, jax.random.key(0)
    flags = _flags(layer, training)
    args, kwargs = as_arguments(layer, inputs)
    state = dict(layer.init(key, *args, **kwargs, **flags))
    weights = state.pop("params", {})

    def call(weights: Any, state: Any, inputs: Any) -> Any:
        (variables, key), (args, kwargs) = state, as_arguments(layer, inputs)
        options = {"rngs": {"dropout": key}, "mutable": list(variables), **flags}
        return layer.apply({"params": weights, **variables}, *args, **kwargs, **options)[0]

    return Pure(call, weights, (state, key))


def _of_equinox(equinox: Any, layer: Any, inputs: Any, training: bool) -> Pure:
    """Its layers take one example, so they are mapped over the batch."""
    layer = equinox.nn.inference_mode(layer, not training)
    weights, rest = equinox.partition(layer, equinox.is_inexact_array)
    takes_key = "key" in inspect.signature(layer.__call__).parameters

    def call(weights: Any, keys: Any, inputs: Any) -> Any:
        def on_example(key: Any, example: Any) -> Any:
            args, kwargs = as_arguments(layer, example)
            return equinox.combine(weights, rest)(
                *args, **kwargs, **{"key": key} if takes_key else {}
            )

        return jax.vmap(on_example)(keys, inputs)

    return Pure(call, weights, jax.random.split(jax.random.key(0), len(jax.tree.leaves(inputs)[0])))


def _flags(layer: Any, training: bool) -> dict[str, bool]:
    """Those of Flax's usual ones that the call takes, and that the module has not fixed."""
    flags = dict.fromkeys(("train", "training"), training)
    flags |= dict.fromkeys(("deterministic", "use_running_average"), not training)
    taken = inspect.signature(layer.__call__).parameters
    return {
        x: value for x, value in flags.items() if x in taken and getattr(layer, x, None) is None
    }
