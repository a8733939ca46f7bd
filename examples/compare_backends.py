"""Train one Keras model on two backends, and compare them layer by layer.

Usage: python examples/compare_backends.py jax torch. Each backend needs a process of its own.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import layerclock


def train(path):
    import keras
    from keras import layers

    stack = [
        layers.Conv2D(32, 3, activation="relu", name="conv"),
        layers.DepthwiseConv2D(3, name="depthwise"),
        layers.MaxPooling2D(name="pool"),
        layers.Flatten(name="flatten"),
        layers.Dense(10, "softmax", name="classify"),
    ]
    model = keras.Sequential([keras.Input((28, 28, 1)), *stack], name="convnet")
    model.compile("adam", "sparse_categorical_crossentropy")
    random = np.random.default_rng(0)
    images, labels = random.random((320, 28, 28, 1), "float32"), random.integers(10, size=320)
    layerclock.instrument(model).fit(images, labels, batch_size=8, verbose=0)
    layerclock.report(model).save(path)


def main(before, after):
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"{name}.json") for name in ("before", "after")]
        for backend, path in zip((before, after), paths, strict=True):
            environment = os.environ | {"KERAS_BACKEND": backend}
            subprocess.run([sys.executable, __file__, path], env=environment, check=True)
        print(f"Before is {before}, and after is {after}.")
        print(layerclock.compare(*paths))


if __name__ == "__main__":
    if len(sys.argv) == 3:
        main(*sys.argv[1:])
    elif sys.argv[-1].endswith(".json"):
        train(sys.argv[1])
    else:
        sys.exit(__doc__)
