"""Find a slow hand-written pooling layer in a small CNN."""

import keras
import numpy as np
from keras import layers, ops

import layerclock


class SlowPooling(layers.Layer):
    """2×2 max pooling, one output row at a time.

    It looks harmless, but the gradient of every slice is a tensor as large as the whole input.
    """

    def call(self, images):
        rows = []
        for top in range(0, images.shape[1], 2):
            strip = ops.max(images[:, top : top + 2], axis=1)
            rows.append(ops.maximum(strip[:, 0::2], strip[:, 1::2]))
        return ops.stack(rows, axis=1)


def main():
    random = np.random.default_rng(0)
    images = random.normal(size=(2048, 32, 32, 3)).astype("float32")
    labels = random.integers(10, size=2048)

    model = keras.Sequential(
        [
            keras.Input((32, 32, 3)),
            layers.Conv2D(16, 3, padding="same", activation="relu", name="conv_1"),
            SlowPooling(name="slow_pool"),
            layers.Conv2D(32, 3, padding="same", activation="relu", name="conv_2"),
            layers.MaxPooling2D(name="stock_pool"),
            layers.Flatten(name="flatten"),
            layers.Dense(10, activation="softmax", name="classify"),
        ],
        name="small_cnn",
    )
    model.compile("adam", "sparse_categorical_crossentropy")

    model = layerclock.instrument(model)
    model.fit(images, labels, batch_size=64, epochs=2, verbose=0)
    print(layerclock.report(model))


if __name__ == "__main__":
    main()
