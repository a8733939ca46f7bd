"""Does a run add up, are its shifts found, and what do its history and `save_to` cost?

Usage: python benchmarks/whole_run.py [sums] [shifts] [memory] [saving]
"""

import pickle
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import keras
import models
import numpy as np
import tensorflow as tf

import layerclock
from layerclock._analysis.buckets import MOST_BUCKETS, Buckets
from layerclock._analysis.stalls import StallFilter, Steps
from layerclock._frameworks.autosave import Autosave

sys.path.append(str(Path(__file__).parents[1] / "tests/helpers"))
from noisy_runs import wandering


def _print_sum(title, model, seconds):
    run = layerclock.report(model)._run
    own = run.spent("layerclock").seconds / run.seconds
    print(f"{title}: {run.seconds / seconds:.2%} of {seconds:.1f} s, layerclock itself {own:.2%}")


def sums():
    """The parts of the run, over a stopwatch around it."""
    for execution in ("graph", "xla"):
        for every in (1, 10):
            model, x, y = models.compiled("cnn", execution)
            data, pause = models.repeated(x, y), lambda *_, **__: time.sleep(0.002)
            options = {"steps_per_epoch": 40, "validation_steps": 10, "epochs": 3, "verbose": 0}
            options["callbacks"] = [keras.callbacks.LambdaCallback(on_train_batch_end=pause)]
            layerclock.instrument(model, every=every)
            start = time.perf_counter()
            model.fit(data, validation_data=data, shuffle=False, **options)
            _print_sum(f"fit, {execution}, every={every}", model, time.perf_counter() - start)
    for every in (1, 10):
        model, x, _ = models.compiled("cnn", "graph")
        layerclock.instrument(model, every=every)
        start = time.perf_counter()
        for step in range(120):
            time.sleep(0.005)
            if step % 20 == 10:
                model(x)
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(model(x))
            tape.gradient(loss, model.trainable_weights)
        _print_sum(f"an eager loop, every={every}", model, time.perf_counter() - start)


def shifts(runs=50):
    """A row of 5% of the step becomes a fifth slower, on made-up timestamps."""
    for steps in (500, 2000):
        found = false = 0
        for seed in range(runs):
            start = int(np.random.default_rng(seed).integers(steps // 10, steps * 9 // 10))
            found += any(
                each.path == "small" and abs(each.step - start) <= 0.02 * steps
                for each in wandering(seed, steps, {"forward small": (1.2, start, steps)}).shifts
            )
            false += bool(wandering(seed + runs, steps).shifts)
        print(f"{steps} steps: {found} of {runs} found within 2%, {false} steady runs have one")


def memory(columns=2000, steps=1_000_000, chunk=500):
    """Both passes of 1,000 layers."""
    history, stalls, most = Buckets(), StallFilter(), 0
    seconds = np.random.default_rng(0).uniform(1e-4, 2e-4, (chunk, columns))
    for first in range(0, steps, chunk):
        new = Steps(np.arange(first, first + chunk), seconds, np.ones(chunk, np.int64))
        steady, _ = stalls.feed(new, is_last=False)
        history.add(steady.numbers, steady.seconds)
        if len(history.means()[0]) > 0.95 * MOST_BUCKETS:
            most = max(most, len(pickle.dumps((history, stalls))))
    print(f"the history of {steps:,} steps: at most {most / 1e6:.1f} MB")


def saving(seconds=40):
    """The time that `save_to` takes, by a stopwatch around each write."""
    model, x, y = models.compiled("mlp", "graph")
    writes, write, start = [], Autosave._write, time.perf_counter()

    def timed(*args, **kwargs):
        begun = time.perf_counter()
        write(*args, **kwargs)
        writes.append((begun - start, time.perf_counter() - begun))

    with tempfile.TemporaryDirectory() as folder, mock.patch.object(Autosave, "_write", timed):
        layerclock.instrument(model, save_to=Path(folder, "p.json"))
        while (elapsed := time.perf_counter() - start) < seconds:
            model.fit(models.repeated(x, y), steps_per_epoch=2000, shuffle=False, verbose=0)
        share = sum(each for _, each in writes) / elapsed
        print(
            f"{len(writes)} writes from {writes[0][0]:.1f} s on take {share:.2%} of {elapsed:.0f} s"
        )
        layerclock.remove(model)


PARTS = {each.__name__: each for each in (sums, shifts, memory, saving)}

if __name__ == "__main__":
    for part in models.chosen(PARTS):
        PARTS[part]()
