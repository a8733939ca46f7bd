"""One layer alone, set up as it would run inside a model."""

from __future__ import annotations

from contextlib import AbstractContextManager, ExitStack
from typing import Any

import numpy as np
import tensorflow as tf

from layerclock._frameworks.keras.single_layer import layer_inputs
from layerclock._frameworks.keras.single_layer.runner import KerasRunner
from layerclock._frameworks.tensorflow import anatomy
from layerclock._frameworks.tensorflow.isolated_run import (
    IsolatedRun,
    require_eager,
    stand_in_loss,
    trainable_variables,
)
from layerclock._frameworks.tensorflow.restore_state import restoring_random_state
from layerclock._microbench.runner import Bench, Settings, ballast_bytes
from layerclock._model.records import Mode


class _Holder(tf.Module):  # type: ignore[misc]
    """Stands for the model, which has no row of its own."""

    def __init__(self, layer: Any) -> None:
        super().__init__(name="bench")
        self.layer = layer


class LayerBench(IsolatedRun):
    def __init__(self, undo: ExitStack, layer: Any, inputs: Any, settings: Settings) -> None:
        self.bytes = sum(_bytes_of(each) for each in tf.nest.flatten(inputs, True))
        ballast = ballast_bytes(self.bytes)
        arguments = inputs, tf.zeros(ballast // tf.float32.size + 1)
        mode: Mode = "train" if settings.training else "predict"
        step = _step_of(layer, settings)
        super().__init__(undo, _Holder(layer), step, arguments, mode, settings.execution or "graph")
        self.step()
        self.bytes += ballast + sum(map(_bytes_of, trainable_variables(layer)))


class Runner(KerasRunner):
    """It also takes a `tf.Module` or a layer of `tf_keras`, so it uses no op of Keras 3."""

    executions = ("graph", "xla")
    misfits = (ValueError, tf.errors.InvalidArgumentError)

    def bench(self, undo: ExitStack, *arguments: Any) -> Bench:
        require_eager("Timing a layer")
        return super().bench(undo, *arguments)

    def start(self, undo: ExitStack, layer: Any, inputs: Any, settings: Settings) -> Bench:
        return LayerBench(undo, layer, inputs, settings)

    def as_tensor(self, values: Any, dtype: str | None = None) -> Any:
        tensor = values if tf.is_tensor(values) else tf.constant(np.asarray(values))
        return tensor if dtype in (None, "string") else tf.cast(tensor, dtype)

    def is_shape(self, value: Any) -> bool:
        return isinstance(value, tf.TensorShape) or super().is_shape(value)

    def is_example(self, value: Any) -> bool:
        return bool(tf.is_tensor(value)) or super().is_example(value)

    def is_built(self, layer: Any) -> bool:
        return anatomy.is_built(layer)

    def dtype_name(self, dtype: Any) -> str:
        return str(tf.as_dtype(dtype).name)

    def restoring_random_state(self) -> AbstractContextManager[None]:
        return restoring_random_state()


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
