"""Keras on JAX or PyTorch: the overhead of `fit`, whether any bit changes, and planted costs.

Usage: KERAS_BACKEND=jax python benchmarks/keras_backends.py. Run it on a quiet machine.
"""

import itertools
import sys
import time

import keras
import numpy as np
import planted_rows
import turns
from keras import layers, ops
from planted_rows import LIMIT, SIDE, multiply

import layerclock

SECONDS, STEPS = 90, 6
TRUTH = {"stem": (4, 6), "block": (14, 16), "block/a": (10, 4), "block/b": (4, 12), "head": (6, 8)}


def transformer():
    x = layers.Embedding(1024, 256)(tokens := keras.Input((64,), dtype="int32"))
    for _ in range(4):
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, 64)(x, x))
        x = layers.LayerNormalization()(x + layers.Dense(256)(layers.Dense(1024, "gelu")(x)))
    model = keras.Model(tokens, layers.Dense(10, "softmax")(layers.GlobalAveragePooling1D()(x)))
    return model, np.random.default_rng(0).integers(1024, size=(8 * STEPS, 64))


def cnn():
    stack = [keras.Input((32, 32, 3))]
    for n, width in enumerate((32, 64, 64, 128)):
        stack += layers.Conv2D(width, 3, 1 + n % 2, "same"), layers.BatchNormalization()
        stack.append(layers.ReLU())
    model = keras.Sequential([*stack, layers.GlobalAveragePooling2D(), layers.Dense(10, "softmax")])
    return model, np.random.default_rng(0).random((32 * STEPS, 32, 32, 3), "float32")


class Trainer(keras.callbacks.Callback):
    """Times an epoch, without the setting up and tearing down of `fit`."""

    def __init__(self, build):
        super().__init__()
        keras.utils.set_random_seed(0)
        self.subject, self._x = build()
        self.subject.compile("adam", "sparse_categorical_crossentropy")

    def seconds(self):
        labels, size = np.arange(len(self._x)) % 10, len(self._x) // STEPS
        self.subject.fit(self._x, labels, size, verbose=0, shuffle=False, callbacks=[self])
        return self._seconds / STEPS

    def on_epoch_begin(self, epoch, logs=None):
        self._start = time.perf_counter()

    def on_epoch_end(self, epoch, logs=None):
        self._seconds = time.perf_counter() - self._start


def overhead(build):
    """Only the timed model's turns have layerclock's hooks, unless that means compiling."""
    trainers = {each: Trainer(build) for each in ("untouched", "control", "layerclock")}
    plain, timed = trainers["untouched"].subject, trainers["layerclock"].subject
    is_eager = not timed.jit_compile

    def turn(contender):
        if is_eager:
            (layerclock.instrument if contender == "layerclock" else layerclock.remove)(timed)
            trainers[contender].seconds()
        return trainers[contender].seconds()

    layerclock.instrument(timed)
    for each in trainers:
        turn(each)
    pairs = zip(plain.get_weights(), timed.get_weights(), strict=True)
    differing = sum(not np.array_equal(*pair) for pair in pairs)
    print(f"{build.__name__} on {keras.backend.backend()}: {differing} weights differ")
    turns.compare(turn, ["control", "layerclock"], SECONDS)
    layerclock.remove(timed)
    return differing


class Costly(layers.Layer):
    def __init__(self, name):
        super().__init__(name=name)
        self.matrix = self.add_weight((SIDE, SIDE), "orthogonal", trainable=False)
        self.bias = self.add_weight((SIDE, SIDE), "zeros")

    def call(self, x):
        forward, backward = TRUTH.get(self.name) or TRUTH[f"block/{self.name}"]
        matrix = ops.convert_to_tensor(self.matrix)

        @ops.custom_gradient
        def costly(x):
            def gradient(*arguments, upstream=None):
                return multiply(arguments[0] if upstream is None else upstream, matrix, backward)

            return multiply(x, matrix, forward), gradient

        return costly(x + self.bias)

    def compute_output_shape(self, shape):
        return shape


def worst_error():
    block = keras.Sequential([Costly("a"), Costly("b")], name="block")
    model = keras.Sequential([Costly("stem"), block, Costly("head")])
    model.compile(keras.optimizers.SGD(1e-6), "mse")
    x = np.random.default_rng(0).normal(size=(SIDE, SIDE)).astype("float32")

    def train(steps):
        batches = itertools.repeat((x, x))
        model.fit((each for each in batches), steps_per_epoch=steps, shuffle=False, verbose=0)

    return planted_rows.worst_error(model, train, TRUTH)


if __name__ == "__main__":
    turns.keep_freed_memory()
    error = worst_error()
    sys.exit(sum(map(overhead, (transformer, cnn))) > 0 or error > LIMIT)
