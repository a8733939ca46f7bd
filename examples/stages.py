"""Cut one long `call` into stages, to see which part of it is slow."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

import layerclock


class Attention(keras.Layer):
    def build(self, shape):
        self.projection = self.add_weight((3, shape[-1], shape[-1]))

    def call(self, x):
        x = layerclock.mark(x, "project")
        q, k, v = (x @ self.projection[i] for i in range(3))
        q, k = layerclock.mark((q, k), "score")
        scores = tf.matmul(q, k, transpose_b=True) / x.shape[-1] ** 0.5
        scores = layerclock.mark(scores, "softmax")
        weights = tf.nn.softmax(scores)
        weights, v = layerclock.mark((weights, v), "mix")
        return weights @ v


def main():
    x = np.random.default_rng(0).normal(size=(320, 256, 32)).astype("float32")
    stack = [
        layers.Dense(64, name="embed"),
        Attention(name="attention"),
        layers.Dense(32, name="head"),
    ]
    model = layerclock.instrument(keras.Sequential([keras.Input((256, 32)), *stack], name="stages"))
    model.compile("adam", "mse")
    model.fit(x, x, batch_size=16, epochs=2, verbose=0)
    print(layerclock.report(model))


if __name__ == "__main__":
    main()
