"""Work of a known size, to plant in a step."""

import statistics
import time

import keras
import numpy as np
import tensorflow as tf

COMPILE = {
    "eager": {"run_eagerly": True, "jit_compile": False},
    "graph": {"jit_compile": False},
    "xla": {"jit_compile": True},
}
FEATURES = 16
BATCH = np.random.default_rng(0).normal(size=(8, FEATURES)).astype("float32")

# A product with an orthogonal matrix neither overflows nor fades into slow denormals.
_MATRIX = np.linalg.qr(np.random.default_rng(1).normal(size=(896, 896)))[0].astype("float32")


def spend(x, products):
    """`x`, after that many large matrix products which depend on it."""
    if products == 0:
        return x
    matrix = tf.constant(_MATRIX)
    result = matrix * tf.cos(tf.reduce_sum(x))
    for _ in range(products):
        result = result @ matrix
    return x + 1e-30 * tf.reduce_sum(result)


def spend_both_ways(x, forward, backward):
    return tf.custom_gradient(lambda x: (spend(x, forward), lambda dy: spend(dy, backward)))(x)


class Costly(keras.layers.Layer):
    """Spends products on its input and on its weight, each as (forward, backward)."""

    def __init__(self, name, on_input=(0, 0), on_weight=(0, 0)):
        super().__init__(name=name)
        self.on_input, self.on_weight = on_input, on_weight
        self.gain = self.add_weight(shape=(FEATURES,), initializer="ones")

    def call(self, x):
        gain = spend_both_ways(tf.convert_to_tensor(self.gain), *self.on_weight)
        return spend_both_ways(x, *self.on_input) * gain


def stopwatch(function, repeats):
    """The median seconds of a call."""
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        function()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)
