"""The TensorFlow half of `gpu.py`: a Keras model whose layers are nothing but matrix products."""

import keras
import tensorflow as tf
from costs import COMPILE

import layerclock
from layerclock._tensorflow import gpus

PRODUCTS = {"a": (8, 24), "b": (32, 8), "c": (16, 16)}  # forward and backward


def multiply(x, matrix, products):
    for _ in range(products):
        x = x @ matrix
    return x


class Products(keras.Layer):
    def __init__(self, name, matrix):
        super().__init__(name=name, autocast=False)
        self.matrix = matrix

    def compute_output_shape(self, input_shape):
        return input_shape

    def call(self, x):
        forward, backward = PRODUCTS[self.name]
        matrix = tf.convert_to_tensor(self.matrix)

        @tf.custom_gradient
        def both_ways(x):
            return multiply(x, matrix, forward), lambda dy: multiply(dy, matrix, backward)

        return both_ways(x)


class KerasPath:
    def __init__(self, execution, side):
        self.name = f"TensorFlow {tf.__version__}, {execution}"
        self.counts = {
            f"{name} {each}": count
            for name, counts in PRODUCTS.items()
            for each, count in zip(("forward", "backward"), counts, strict=True)
        }
        self._x = tf.random.normal((side, side))
        self._matrix = tf.Variable(tf.random.normal((side, side), stddev=side**-0.5), False)
        self._multiply = tf.function(multiply, jit_compile=execution == "xla")
        stack = [Products(name, self._matrix) for name in PRODUCTS]
        self._model = keras.Sequential([keras.Input((side,)), keras.layers.Dense(side), *stack])
        self._model.compile(keras.optimizers.SGD(0.0), "mse", **COMPILE[execution])
        layerclock.instrument(self._model)

    def multiply(self, products, wait):
        result = self._multiply(self._x, self._matrix, products)
        if wait:
            result[0, 0].numpy()

    def measure(self):
        layerclock.reset(self._model)
        self._model.train_on_batch(self._x, self._x)
        profile = layerclock.report(self._model)
        rows = [profile[name] for name in PRODUCTS]
        return [each.median for row in rows for each in (row.forward, row.backward)]

    def stream(self):
        return gpus.gpu_of("GPU:0").stream if gpus.any_visible() else 0


def paths(rehearse, side):
    if rehearse or gpus.any_visible():
        for execution in COMPILE:
            yield KerasPath(execution, side)
