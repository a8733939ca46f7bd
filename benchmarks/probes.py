"""Do `ops` account for a layer's time, and does `time_layer` match the layer's row in a model?

Usage: python benchmarks/probes.py [ops] [alone] [graph] [xla]. Run it on a quiet machine.
"""

import runpy
import statistics
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from costs import BATCH, COMPILE, Costly
from keras import layers
from models import chosen

import layerclock

SlowPooling = runpy.run_path(Path(__file__).parent.parent / "examples/slow_pooling.py")[
    "SlowPooling"
]
LEAST_COVERAGE, MOST_ERROR, LEAST_SECONDS = 0.85, 0.15, 1e-3
ROUNDS = 11
PARTS, EXECUTIONS = ("ops", "alone"), ("graph", "xla")
X = np.random.default_rng(0).normal(size=(64, 32, 32, 3)).astype("float32")
Y = np.arange(64) % 10


def compiled(stack, execution):
    model = keras.Sequential([keras.Input(X.shape[1:]), *stack, layers.Dense(10, "softmax")])
    model.compile("sgd", "sparse_categorical_crossentropy", **COMPILE[execution])
    return model


def convolutions(filters):
    return [
        layers.Conv2D(16, 3, padding="same", activation="relu", name="conv_1"),
        SlowPooling(name="slow_pool"),
        layers.Conv2D(filters, 3, padding="same", activation="relu", name="conv_2"),
    ]


def readme(execution):
    pool = layers.MaxPooling2D(name="stock_pool")
    return compiled([*convolutions(32), pool, layers.Flatten()], execution)


def mixed(execution):
    stack = [
        layers.BatchNormalization(name="norm"),
        layers.MaxPooling2D(name="stock_pool"),
        layers.Reshape((64, 64)),
        layers.LSTM(64, return_sequences=True, name="lstm"),
        layers.Flatten(),
        layers.Dense(512, "relu", name="hidden"),
    ]
    return compiled([*convolutions(64), *stack], execution)


def coverage():
    """In graph mode on one thread, which must be set before TensorFlow runs anything."""
    tf.config.threading.set_inter_op_parallelism_threads(1)
    tf.config.threading.set_intra_op_parallelism_threads(1)
    planted = keras.Sequential([Costly("inputs", (4, 6)), Costly("weights", on_weight=(3, 8))])
    planted.compile("sgd", "mse", **COMPILE["graph"])
    shares = []
    for layer in (*layerclock.ops(mixed("graph"), X, Y), *layerclock.ops(planted, BATCH, BATCH)):
        for name, found in (("forward", layer.forward), ("backward", layer.backward)):
            if found and found.time.median > LEAST_SECONDS:
                shares.append(found.coverage)
                figures = f"{found.time.median * 1e3:7.1f} ms {found.coverage:6.1%}"
                print(f"  {layer.path:12}{name:9}{figures}  {found.ops[0].type}")
    print(f"ops cover at least {min(shares):.1%} of a pass (limit {LEAST_COVERAGE:.0%})")
    return min(shares) >= LEAST_COVERAGE


def total(row):
    return sum(timing.median for timing in (row.forward, row.backward) if timing)


def alone(build, execution):
    """The model runs before and after each turn of a layer. A figure is the median ratio."""
    model = layerclock.instrument(build(execution))

    def in_model():
        layerclock.reset(model)
        for _ in range(5):
            model.train_on_batch(X, Y)
        return layerclock.report(model)

    in_model()
    errors = []
    for row in (row for row in in_model() if total(row) > LEAST_SECONDS):
        layer, pairs = model.get_layer(row.name), []
        options = {"execution": execution, "input_gradient": layer is not model.layers[0]}
        for _ in range(ROUNDS):
            before = total(in_model()[row.name])
            own = layerclock.time_layer(layer, (64, *layer.input.shape[1:]), budget=0.3, **options)
            pairs.append((total(own), (before + total(in_model()[row.name])) / 2))
        errors.append(statistics.median(own / inside for own, inside in pairs) - 1)
        own, inside = (statistics.median(each) * 1e3 for each in zip(*pairs, strict=True))
        print(f"  {row.name:12}{inside:7.2f} ms in the model {own:7.2f} alone {errors[-1]:+6.1%}")
    worst = max(errors, key=abs)
    print(f"{build.__name__}, {execution}: at worst {worst:+.1%} off (limit {MOST_ERROR:.0%})")
    return abs(worst) <= MOST_ERROR


def main():
    parts = chosen(PARTS, EXECUTIONS)
    if parts == ["ops"]:
        return coverage()
    met = ["ops" not in parts or not subprocess.call([sys.executable, __file__, "ops"])]
    executions = chosen(EXECUTIONS, PARTS)
    return all(met + [alone(build, each) for build in (readme, mixed) for each in executions])


if __name__ == "__main__":
    sys.exit(not main())
