"""The models that the benchmarks use. Run, it trains them instrumented and prints their tables.

Usage: python benchmarks/models.py [MODEL ...] [graph] [xla]
"""

import sys
from functools import partial

import keras
import numpy as np
import tensorflow as tf
from costs import COMPILE
from keras import layers

import layerclock

CLASSES = 10
VOCABULARY, LENGTH = 10_000, 64
RANDOM = np.random.default_rng(0)


def classifier(batch_shape, *stack):
    model = keras.Sequential(
        [keras.Input(batch_shape[1:]), *stack, layers.Dense(CLASSES, "softmax")]
    )
    return model, RANDOM.normal(size=batch_shape).astype("float32")


def tiny():
    return classifier((2, 8), layers.Dense(8))


def mlp():
    return classifier((32, 64), *(layers.Dense(64, "relu") for _ in range(20)))


def cnn():
    blocks = [(layers.Conv2D(n, 3, activation="relu"), layers.MaxPooling2D()) for n in (32, 64)]
    return classifier(
        (64, 28, 28, 1), *blocks[0], *blocks[1], layers.Flatten(), layers.Dropout(0.5)
    )


def blocks():
    """Cheap layers, which XLA fuses into each other."""
    kinds = [partial(layers.Conv2D, 32, 1), layers.BatchNormalization, layers.ReLU]
    stack = [kind() for kind in [*kinds, partial(layers.Rescaling, 0.9)] * 6]
    return classifier((16, 32, 32, 32), *stack, layers.GlobalAveragePooling2D())


def application(build, batch):
    model = build(weights=None, input_shape=(64, 64, 3), classes=CLASSES)
    return model, RANDOM.normal(size=(batch, 64, 64, 3)).astype("float32")


def _text_model(body):
    tokens = keras.Input((LENGTH,), dtype="int32")
    features = body(layers.Embedding(VOCABULARY, 64)(tokens))
    model = keras.Model(tokens, layers.Dense(CLASSES, "softmax")(features))
    return model, RANDOM.integers(VOCABULARY, size=(32, LENGTH)).astype("int32")


def resnet():
    return application(keras.applications.ResNet50, 4)


def mobilenet():
    return application(keras.applications.MobileNetV2, 8)


def text():
    return _text_model(lambda x: layers.GlobalMaxPooling1D()(layers.Conv1D(128, 5)(x)))


def lstm():
    return _text_model(layers.LSTM(128))


def transformer():
    def body(x):
        for _ in range(2):
            x = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, 16, dropout=0.1)(x, x))
            x = layers.LayerNormalization()(x + layers.Dense(64)(layers.Dense(256, "gelu")(x)))
        return layers.GlobalAveragePooling1D()(x)

    return _text_model(body)


BUILDERS = {
    each.__name__: each
    for each in (tiny, mlp, cnn, blocks, mobilenet, resnet, text, lstm, transformer)
}


def compiled(name, execution):
    """A new model, and a batch of inputs and labels."""
    model, x = BUILDERS[name]()
    model.compile("sgd", "sparse_categorical_crossentropy", **COMPILE[execution])
    return model, x, np.arange(len(x)) % CLASSES


def repeated(*batch):
    return tf.data.Dataset.from_tensors(batch).repeat()


def chosen(names, *other_names):
    """Those of `names` that the command line holds, or else all of them."""
    known = dict.fromkeys(name for each in (names, *other_names) for name in each)
    if unknown := set(sys.argv[1:]).difference(known):
        sys.exit(f"Unknown: {', '.join(unknown)}. Choose from {', '.join(known)}.")
    return [name for name in names if name in sys.argv[1:]] or list(names)


def main():
    executions = ("graph", "xla")
    for name in chosen(BUILDERS, executions):
        for execution in chosen(executions, BUILDERS):
            model, x, y = compiled(name, execution)
            layerclock.instrument(model, every=2)
            model.fit(repeated(x, y), steps_per_epoch=20, shuffle=False, verbose=0)
            profile = layerclock.report(model)
            print(profile.table(by_type=True) if len(profile.layers) > 60 else profile, end="\n\n")


if __name__ == "__main__":
    main()
