"""Draw the latency of each convolution of a CNN against its input and output channels.

Usage: python examples/channel_sweep.py [FILE.png]. It needs matplotlib.
"""

import sys

import keras
from keras import layers
from matplotlib import pyplot

import layerclock

SCALES = (0.25, 0.5, 1)  # what pruning might leave of a layer's channels


def small_cnn():
    return keras.Sequential(
        [
            keras.Input((32, 32, 3)),
            layers.Conv2D(32, 3, padding="same", activation="relu", name="conv_1"),
            layers.MaxPooling2D(),
            layers.Conv2D(64, 3, padding="same", activation="relu", name="conv_2"),
            layers.MaxPooling2D(),
            layers.Conv2D(128, 3, padding="same", activation="relu", name="conv_3"),
            layers.GlobalAveragePooling2D(),
            layers.Dense(10),
        ]
    )


def pruned(channels):
    return sorted({max(round(channels * scale), 1) for scale in SCALES})


def main(path="channel_sweep.png", budget=1.0):
    convolutions = [layer for layer in small_cnn().layers if isinstance(layer, layers.Conv2D)]
    figure, axes = pyplot.subplots(2, len(convolutions), figsize=(13, 7), layout="constrained")
    for layer, (above, below) in zip(convolutions, axes.T, strict=True):
        result = layerclock.sweep(
            layer,
            filters=pruned(layer.filters),
            input_channels=pruned(layer.input.shape[-1]),
            batch_size=256,
            training=False,
            budget=budget,
        )
        print(result, end="\n\n")
        if result.interrupted:
            break
        result.plot("lines", x="filters", ax=above)
        result.plot("heatmap", x="filters", ax=below)
    figure.savefig(path, dpi=90)
    print(f"Saved {path}")


if __name__ == "__main__":
    main(*sys.argv[1:2])
