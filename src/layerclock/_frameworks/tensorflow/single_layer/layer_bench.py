"""One layer alone, set up as it would run inside a model."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import tensorflow as tf

from layerclock._errors import LayerclockError
from layerclock._frameworks.tensorflow import anatomy
from layerclock._frameworks.tensorflow.isolated_run import (
    IsolatedRun,
    require_eager,
    stand_in_loss,
    trainable_variables,
)
from layerclock._frameworks.tensorflow.restore_state import restoring_random_state
from layerclock._frameworks.tensorflow.single_layer import layer_copy, layer_inputs
from layerclock._microbench.runner import Settings
from layerclock._model.records import Mode

# In a model, other layers push a layer's weights and saved tensors out of the caches. Reading some
# ballast before each pass does the same. Larger tensors have larger neighbours.
_BALLAST_PER_INPUT = 64
_MOST_BALLAST_BYTES = 2**25


class _Holder(tf.Module):  # type: ignore[misc]
    """Stands for the model, which has no row of its own."""

    def __init__(self, layer: Any) -> None:
        super().__init__(name="bench")
        self.layer = layer


class LayerBench(IsolatedRun):
    """Closing `undo` frees it, and leaves `layer` as it was."""

    def __init__(
        self, undo: ExitStack, layer: Any, changes: Mapping[str, Any], settings: Settings
    ) -> None:
        require_eager("Timing a layer")
        if settings.execution not in (None, "graph", "xla"):
            raise ValueError(f"execution must be 'graph' or 'xla', not {settings.execution!r}.")
        self._settings = settings
        dtype = settings.dtype and _dtype_name(settings.dtype)
        is_policy = dtype is not None and "float" in dtype
        policy = dtype if is_policy and hasattr(layer, "dtype_policy") else None
        self._input_dtype = dtype if policy is None else None
        keeps_dtype = policy is None or policy == layer.dtype_policy.name
        undo.enter_context(restoring_random_state())
        if anatomy.is_built(layer) and keeps_dtype and not changes and self._try(undo, layer):
            return
        with layer_copy.using_policy(layer, None if keeps_dtype else policy):
            self._start(undo, layer_copy.remade(layer, changes, keeps_dtype))

    def _try(self, undo: ExitStack, layer: Any) -> bool:
        """The layer itself is the most faithful, if its weights fit this input."""
        try:
            self._start(undo, layer)
        except (ValueError, tf.errors.InvalidArgumentError) as error:
            try:
                layer_copy.remade(layer, {}, keep_dtype=True)
            except LayerclockError:
                raise error from None
            return False
        return True

    def _start(self, undo: ExitStack, layer: Any) -> None:
        settings = self._settings
        dtype = self._input_dtype or layer_inputs.usual_dtype(layer)
        inputs = layer_inputs.generated(settings.input_shape, layer, dtype)
        self.bytes = sum(_bytes_of(each) for each in tf.nest.flatten(inputs, True))
        ballast_bytes = min(_BALLAST_PER_INPUT * self.bytes, _MOST_BALLAST_BYTES)
        arguments = inputs, tf.zeros(ballast_bytes // tf.float32.size + 1)
        mode: Mode = "train" if settings.training else "predict"
        step = _step_of(layer, settings)
        with ExitStack() as own:
            super().__init__(
                own, _Holder(layer), step, arguments, mode, settings.execution or "graph"
            )
            self.step()
            undo.enter_context(own.pop_all())
        self.bytes += ballast_bytes + sum(map(_bytes_of, trainable_variables(layer)))


class Runner:
    """The `LayerRunner` of TensorFlow."""

    bench = LayerBench
    check_arguments = staticmethod(layer_copy.check_arguments)
    usual_shape = staticmethod(layer_inputs.usual_shape)
    map_shapes = staticmethod(layer_inputs.map_shapes)
    random_values = staticmethod(layer_inputs.random_values)
    restoring_random_state = staticmethod(restoring_random_state)

    def is_channels_first(self, layer: Any) -> bool:
        return getattr(layer, "data_format", None) == "channels_first"


def _dtype_name(dtype: Any) -> str:
    name = dtype if isinstance(dtype, str) else getattr(dtype, "name", None)
    if name in ("mixed_float16", "mixed_bfloat16"):
        return str(name)
    try:
        return str(tf.as_dtype(name or dtype).name)
    except TypeError:
        raise ValueError(
            f"{dtype!r} is no dtype. Use one such as 'float16', 'mixed_bfloat16' or 'int32'."
        ) from None


def _bytes_of(tensor: Any) -> int:
    return int(tensor.shape.num_elements() or 0) * int(tensor.dtype.size)


def _step_of(layer: Any, settings: Settings) -> Any:
    """The input is an argument, and so unknown to the compiler.

    As in a model, an op has just made it, and another reads the output.
    """
    flag = layer_inputs.training_flag(layer, settings.training)

    def step(inputs: Any, ballast: Any) -> Any:
        zero = tf.reduce_min(ballast)
        inputs = tf.nest.map_structure(
            lambda x: x + tf.cast(zero, x.dtype) if _is_dense_float(x) else x, inputs
        )
        args, kwargs = layer_inputs.as_arguments(layer, inputs)
        if not settings.training:
            return layer(*args, **kwargs, **flag)
        watched = list(filter(_is_dense_float, tf.nest.flatten(inputs)))
        watched = watched if settings.input_gradient else []
        with tf.GradientTape() as tape:
            tape.watch(watched)
            outputs = layer(*args, **kwargs, **flag)
            loss = stand_in_loss(outputs) * (1 + tf.reduce_max(ballast))
        others = [each for each in tf.nest.flatten(outputs) if not _is_dense_float(each)]
        return loss, others, tape.gradient(loss, [watched, trainable_variables(layer)])

    return step


def _is_dense_float(value: Any) -> bool:
    return isinstance(value, tf.Tensor) and value.dtype.is_floating
