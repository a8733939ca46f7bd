"""Train well-known kinds of model instrumented, beside an untouched twin, and print their tables.

Usage: python benchmarks/models.py [MODEL ...] [graph] [xla]
"""

import statistics
import sys
import time

import keras
import numpy as np
from keras import layers

import layerclock

STEPS = 15
CLASSES = 10
VOCABULARY, LENGTH = 10_000, 64
RANDOM = np.random.default_rng(0)


def _application(build):
    model = build(weights=None, input_shape=(64, 64, 3), classes=CLASSES)
    return model, RANDOM.normal(size=(8, 64, 64, 3)).astype("float32")


def _text_model(body):
    tokens = keras.Input((LENGTH,), dtype="int32")
    features = body(layers.Embedding(VOCABULARY, 64)(tokens))
    model = keras.Model(tokens, layers.Dense(CLASSES, "softmax")(features))
    return model, RANDOM.integers(VOCABULARY, size=(32, LENGTH)).astype("int32")


def resnet():
    return _application(keras.applications.ResNet50)


def mobilenet():
    return _application(keras.applications.MobileNetV2)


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


def compare(build, jit_compile):
    models = []
    for _ in range(2):
        keras.backend.clear_session()
        keras.utils.set_random_seed(0)
        model, x = build()
        model.compile("adam", "sparse_categorical_crossentropy", jit_compile=jit_compile)
        models.append(model)
    y = np.arange(len(x)) % CLASSES
    layerclock.instrument(models[1])

    seconds, losses = ([], []), ([], [])
    for _ in range(STEPS):
        for which, model in enumerate(models):
            start = time.perf_counter()
            losses[which].append(model.train_on_batch(x, y))
            seconds[which].append(time.perf_counter() - start)

    profile = layerclock.report(models[1])
    print(profile.table(by_type=True) if len(profile.layers) > 60 else profile)
    plain, timed = seconds
    slow_down = statistics.median(b / a for a, b in zip(plain[1:], timed[1:], strict=True))
    print(
        f"{build.__name__} {profile.execution}: step {slow_down:.2f}x, "
        f"first step {timed[0] / plain[0]:.2f}x, "
        f"first loss {losses[1][0]:.6f} against {losses[0][0]:.6f} untouched\n"
    )


def main():
    builders = {each.__name__: each for each in (resnet, mobilenet, text, lstm, transformer)}
    modes = {"graph": False, "xla": True}
    if unknown := set(sys.argv[1:]) - {*builders, *modes}:
        sys.exit(f"Unknown: {', '.join(unknown)}. Choose from {', '.join([*builders, *modes])}.")
    for name in [each for each in sys.argv if each in builders] or builders:
        for mode in [each for each in sys.argv if each in modes] or modes:
            compare(builders[name], modes[mode])


if __name__ == "__main__":
    main()
