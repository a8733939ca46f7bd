"""TensorFlow: layers and stages against planted costs, and whether the host still runs ahead."""

from typing import Any

import keras
import tensorflow as tf

import layerclock
from gpu_parts import planted
from gpu_parts.check import Check

TRUTH = planted.PRODUCTS | {"c/first": (6, 10), "c/second": (10, 6)}


def find_gpu(check: Check) -> None:
    gpus = tf.config.list_physical_devices("GPU")
    name = tf.config.experimental.get_device_details(gpus[0]).get("device_name") if gpus else None
    check.runs_on(f"TensorFlow {tf.__version__}", (name or "a GPU") if gpus else None)
    tf.config.experimental.enable_tensor_float_32_execution(False)


class Costly(keras.Layer):
    def __init__(self, name: str, matrix: Any) -> None:
        super().__init__(name=name, autocast=False)
        self.matrix, self.built = matrix, True

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape

    def call(self, x: Any) -> Any:
        stages = [path for path in TRUTH if path.startswith(f"{self.name}/")]
        for path in stages:
            x = self.spend(layerclock.mark(x, path.partition("/")[2]), *TRUTH[path])
        return x if stages else self.spend(x, *TRUTH[self.name])

    def spend(self, x: Any, forward: int, backward: int) -> Any:
        matrix = tf.convert_to_tensor(self.matrix)

        @tf.custom_gradient
        def both_ways(x: Any) -> Any:
            y = planted.multiply(x, matrix, forward)
            return y, lambda dy: planted.multiply(dy, matrix, backward)

        return both_ways(x)


class Multiplier:
    """Its loop is its own, because `fit` reads the loss after each step and so waits for it."""

    def __init__(self, check: Check, execution: str) -> None:
        x, matrix = planted.operands(check)
        self._x, self._matrix = tf.identity(x), tf.Variable(matrix, trainable=False)
        self._execution = execution
        self.model = keras.Sequential([Costly(name, self._matrix) for name in planted.PRODUCTS])
        self.model.build(x.shape)
        self._multiply = self._compiled(planted.multiply)
        self.trace_again()

    def trace_again(self) -> None:
        def gradient(x: Any) -> Any:
            with tf.GradientTape() as tape:
                tape.watch(x)
                y = self.model(x)
            return tape.gradient(y, x, y)

        self._step = self._compiled(gradient)

    def _compiled(self, function: Any) -> Any:
        if self._execution == "eager":
            return function
        return tf.function(function, jit_compile=self._execution == "xla")

    def multiply(self, products: int) -> None:
        self._multiply(self._x, self._matrix, products)

    def step(self) -> None:
        self._step(self._x)

    def wait(self) -> None:
        tf.test.experimental.sync_devices()


def run(check: Check) -> None:
    find_gpu(check)
    for execution in ("eager", "graph", "xla"):
        multiplier, title = Multiplier(check, execution), f"TensorFlow, {execution}"
        untouched = planted.host_share(multiplier)
        model = layerclock.instrument(multiplier.model)
        multiplier.trace_again()
        planted.check_rows(check, title, model, multiplier, TRUTH, share=0.15)
        planted.check_waiting(check, title, multiplier, untouched)
        layerclock.remove(model)
