"""What `compare --fail-above 10%` catches, and how often it cries wolf. About 20 minutes.

Usage: python benchmarks/gate.py [FOLDER]. Runs that FOLDER already holds are not made again.
Each run is a process of its own. Run this on a quiet machine.
"""

import itertools
import multiprocessing
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import keras
import models
import numpy as np
import tensorflow as tf

import layerclock

RUNS, EPOCHS, STEPS = 10, 3, 15
LAYER_SECONDS, VALIDATION_STEPS = 0.008, 4


class Sleep(keras.layers.Layer):
    """For `seconds` times the first value of its input."""

    def __init__(self, seconds):
        super().__init__()
        self.seconds = seconds

    def call(self, x):
        def sleep(length):
            time.sleep(self.seconds * float(length))
            return np.float32(0)

        return x + tf.ensure_shape(tf.numpy_function(sleep, [x[0, 0]], tf.float32), ())


def planted(one=1.0, each=1.0, stall=0.0, callback=0.0, validation=1, lengths=0.0):
    def batches(count, wait):
        def generate():
            time.sleep(wait)
            for _ in range(count):
                x = np.full((4, 4), random.uniform(1 - lengths, 1 + lengths), "float32")
                yield x, x

        spec = (tf.TensorSpec((4, 4)),) * 2
        data = tf.data.Dataset.from_generator(generate, output_signature=spec)
        return data.apply(tf.data.experimental.assert_cardinality(count))

    layers = [Sleep(LAYER_SECONDS * each * (one if i == 2 else 1)) for i in range(5)]
    model = keras.Sequential([keras.Input((4,)), *layers, keras.layers.Dense(4)])
    model.compile("sgd", "mse", jit_compile=False)
    layerclock.instrument(model).fit(
        batches(STEPS, stall),
        validation_data=batches(VALIDATION_STEPS * validation, 0),
        callbacks=[
            keras.callbacks.LambdaCallback(on_train_batch_end=lambda *_, **__: time.sleep(callback))
        ],
        epochs=EPOCHS,
        shuffle=False,
        verbose=0,
    )
    return model


def cnn():
    model, x, y = models.compiled("cnn", "graph")
    data = models.repeated(x, y)
    steps = {"steps_per_epoch": 2 * STEPS, "validation_steps": 5, "epochs": EPOCHS}
    layerclock.instrument(model).fit(data, validation_data=data, shuffle=False, verbose=0, **steps)
    return model


# How each is trained, and the number of busy processes beside it.
SETUPS = {
    "plain": (planted, 0),
    "one": (partial(planted, one=1.15), 0),
    "all": (partial(planted, each=1.3), 0),
    "stalls": (partial(planted, stall=0.3), 0),
    "callback": (partial(planted, callback=0.01), 0),
    "validation": (partial(planted, validation=2), 0),
    "varied": (partial(planted, lengths=0.5), 0),
    "varied_one": (partial(planted, lengths=0.5, one=2), 0),
    "busy": (planted, os.cpu_count()),
    "busy_one": (partial(planted, one=3), os.cpu_count()),
    "cnn": (cnn, 0),
    "busy_cnn": (cnn, os.cpu_count()),
}
CASES = {
    "One layer of five at +15%": ("plain", "one"),
    "Every layer at +30%": ("plain", "all"),
    "A stall of 300 ms in each epoch": ("plain", "stalls"),
    "A callback of 10 ms a step": ("plain", "callback"),
    "Validation twice as long": ("plain", "validation"),
    "One layer at 2 times, lengths varying by half": ("varied", "varied_one"),
    "One layer at 3 times, every core busy": ("plain", "busy_one"),
    "No change": ("plain", "plain"),
    "No change, lengths varying by half": ("varied", "varied"),
    "No change, every core busy": ("plain", "busy"),
    "No change in a real CNN": ("cnn", "cnn"),
    "No change in a real CNN, every core busy": ("cnn", "busy_cnn"),
}


def record(name, path):
    layerclock.report(SETUPS[name][0]()).save(path)


@contextmanager
def busy(count):
    hogs = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(count)]
    try:
        yield
    finally:
        for hog in hogs:
            hog.kill()
            hog.wait()


def record_all(folder):
    multiprocessing.set_forkserver_preload(["keras"])
    for number, (name, (train, hogs)) in itertools.product(range(RUNS), SETUPS.items()):
        if not (path := folder / f"{name}-{number}.json").exists():
            # Real work gets its own layout of memory too. Sleeps need not wait for the imports.
            context = multiprocessing.get_context("spawn" if train is cnn else "forkserver")
            with busy(hogs):
                (process := context.Process(target=record, args=(name, path))).start()
                process.join()
            if process.exitcode:
                sys.exit(f"The run {name!r} failed.")


def outcome(before, after):
    comparison = layerclock.compare(before, after)
    return (
        "fails"
        if comparison.regressions(0.1)
        else "undecided"
        if comparison._may_hide(0.1)
        else "passes"
    )


def main(folder):
    record_all(folder)
    runs = {
        name: [layerclock.load(folder / f"{name}-{number}.json") for number in range(RUNS)]
        for name in SETUPS
    }
    pairs = list(itertools.permutations(range(RUNS), 2))
    draws = [random.Random(seed).sample(range(RUNS), 6) for seed in range(200)]
    print("| Change | One run a side: fails / undecided | Three runs a side |\n| --- | --- | --- |")
    for title, (before, after) in CASES.items():
        cells = []
        for size, orders in ((1, pairs), (3, draws)):
            counts = Counter(
                outcome([runs[before][i] for i in x[:size]], [runs[after][i] for i in x[size:]])
                for x in orders
            )
            cells.append(
                " / ".join(f"{counts[x] / len(orders):.0%}" for x in ("fails", "undecided"))
            )
        print(f"| {title} | {' | '.join(cells)} |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(sys.argv[1] if sys.argv[1:] else temporary))
