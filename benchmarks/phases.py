"""Does a cost outside the layers show up in its phase, and do the steps add up to the wait?

Usage: python benchmarks/phases.py [graph] [xla]. Run it on a quiet machine.
"""

import statistics
import sys
import time

import keras
import numpy as np
import tensorflow as tf
from costs import BATCH, COMPILE, Costly, spend, spend_both_ways

import layerclock

PRODUCTS, SLEEP = 12, 0.2
STEPS, ROUNDS, STEPS_A_ROUND = 30, 9, 3
SPEC = tf.TensorSpec(BATCH.shape)
PLACES = ("data", "loss", "optimizer", "metrics", "callbacks")


class Stopwatch(keras.callbacks.Callback):
    """Times each batch from its first callback to its last."""

    def __init__(self, sleep=0.0):
        super().__init__()
        self.sleep, self.seconds = sleep, []

    def on_train_batch_begin(self, batch, logs=None):
        self.start = time.perf_counter()

    def on_train_batch_end(self, batch, logs=None):
        if self.sleep:
            time.sleep(self.sleep)
        self.seconds.append(time.perf_counter() - self.start)


def trainer(execution, place):
    """A function that fits with a cost in `place`, and gives the mean seconds of each part."""
    products = dict.fromkeys(PLACES, 0) | {place: PRODUCTS}

    def batches():
        while True:
            time.sleep(SLEEP * (place == "data"))
            yield BATCH, -BATCH

    def loss(y, prediction):
        half = products["loss"] // 2
        return tf.reduce_mean(spend_both_ways(prediction - y, half, half) ** 2, axis=-1)

    def metric(y, prediction):
        return spend(y, products["metrics"])

    class Optimizer(keras.optimizers.SGD):
        def update_step(self, gradient, variable, learning_rate):
            self.assign_sub(variable, 1e-4 * spend(gradient, products["optimizer"] // 2))

    model = keras.Sequential([Costly("first", (1, 0)), Costly("second", (1, 1))])
    model.compile(Optimizer(), loss, metrics=[metric], **COMPILE[execution])
    layerclock.instrument(model)

    def fit():
        watch = Stopwatch(SLEEP * (place == "callbacks"))
        layerclock.reset(model)
        data = tf.data.Dataset.from_generator(batches, output_signature=(SPEC, SPEC))
        model.fit(data, steps_per_epoch=STEPS_A_ROUND, shuffle=False, verbose=0, callbacks=[watch])
        profile = layerclock.report(model)
        return {phase: timing.mean for phase, timing in profile.phases.items() if timing} | {
            "callbacks": profile.callbacks.mean,
            "layers": sum(row.forward.mean + row.backward.mean for row in profile.layers),
            "stopwatch": statistics.mean(watch.seconds),
        }

    fit()
    return fit


def planted_costs(execution):
    """The plain and the costly model take turns, so that the machine's drift cancels."""
    plain, misses = trainer(execution, None), 0
    for place in PLACES:
        costly = trainer(execution, place)
        rounds = [(plain(), costly()) for _ in range(ROUNDS)]
        there, in_layers = (
            statistics.median(
                (after[part] - before[part]) / (after["stopwatch"] - before["stopwatch"])
                for before, after in rounds
            )
            for part in (place, "layers")
        )
        print(f"{execution}: rise in {place}: {there:.0%} shows there, {in_layers:.0%} in layers")
        misses += abs(there - 1) > 0.10 or abs(in_layers) > 0.10
    return misses


def whole_step(execution):
    model = keras.applications.ResNet50(weights=None, input_shape=(64, 64, 3), classes=10)
    model.compile("sgd", "sparse_categorical_crossentropy", **COMPILE[execution])
    images = np.random.default_rng(0).normal(size=(8 * STEPS, 64, 64, 3)).astype("float32")
    watch = Stopwatch()
    layerclock.instrument(model)
    model.fit(images, np.zeros(len(images)), batch_size=8, verbose=0, callbacks=[watch])
    profile = layerclock.report(model)
    covered = profile.step.total / sum(watch.seconds[profile.warmup :])
    other = profile.phases.other.total / profile.step.total
    print(f"{execution}: ResNet50's steps are {covered:.1%} of a stopwatch, other is {other:.1%}")
    return abs(covered - 1) > 0.03 or other > 0.03


if __name__ == "__main__":
    executions = sys.argv[1:] or ("graph", "xla")
    sys.exit(sum(planted_costs(each) + whole_step(each) for each in executions))
