"""How much slower are `fit` and `predict`, beside a control and TensorFlow's profiler?

Usage: python benchmarks/overhead.py [MODEL ...] [graph] [xla] [train] [predict]

Identical models take short turns in a random order, and a figure is the median of their ratios.
The control is a second untouched model: a figure as near to 1 as the control is noise.
"""

import random
import statistics
import tempfile
import time

import keras
import models
import tensorflow as tf
from turns import keep_freed_memory

import layerclock

SECONDS = {"mlp": 15, "cnn": 15, "blocks": 15, "mobilenet": 25, "resnet": 30}
SAMPLED = ("mlp", "cnn")  # these are also run with every=100
BOTH_WAYS = ("mlp", "cnn", "blocks")  # and these, under XLA, with fused=True and fused=False
EXECUTIONS, MODES = ("graph", "xla"), ("train", "predict")
TURN_SECONDS = 0.08


class Runner(keras.callbacks.Callback):
    """Times the batches of a loop, without its setting up and tearing down."""

    def __init__(self, name, execution, every=None, copies=1, **settings):
        super().__init__()
        self.subject, *batch = models.compiled(name, execution)
        x, y = (tf.concat([each] * copies, 0) for each in batch)
        self._data = {"train": models.repeated(x, y), "predict": models.repeated(x)}
        if every:
            layerclock.instrument(self.subject, every=every, **settings)

    def seconds_a_step(self, mode, steps):
        self._start = None
        loop = self.subject.fit if mode == "train" else self.subject.predict
        limit = (
            {"steps_per_epoch": steps, "shuffle": False} if mode == "train" else {"steps": steps}
        )
        loop(self._data[mode], verbose=0, callbacks=[self], **limit)
        return (self._end - self._start) / steps

    def on_train_batch_begin(self, batch, logs=None):
        self._start = self._start or time.perf_counter()

    def on_train_batch_end(self, batch, logs=None):
        self._end = time.perf_counter()

    on_predict_batch_begin, on_predict_batch_end = on_train_batch_begin, on_train_batch_end


def under_profiler(runner, mode, steps):
    """Its cost includes stopping it, which is when it works through what it has recorded."""
    with tempfile.TemporaryDirectory() as folder:
        with tf.profiler.experimental.Profile(folder):
            seconds = runner.seconds_a_step(mode, steps)
            stopping = time.perf_counter()
        return seconds + (time.perf_counter() - stopping) / steps


def compare(name, execution, modes):
    plain = Runner(name, execution)
    others = {"control": Runner(name, execution), "layerclock": Runner(name, execution, 1)}
    if name in SAMPLED:
        others["every=100"] = Runner(name, execution, 100)
    if execution == "xla" and name in BOTH_WAYS:
        others |= {f"fused={x}": Runner(name, execution, 1, fused=x) for x in (True, False)}
    runners = [plain, *others.values()]

    for mode in modes:
        for runner in runners:
            runner.seconds_a_step(mode, 4)
        steps = max(1, round(TURN_SECONDS / plain.seconds_a_step(mode, 2)))
        rounds, deadline = [], time.perf_counter() + SECONDS[name] / (1 if mode == "train" else 2)
        while time.perf_counter() < deadline:
            order = random.sample(runners, len(runners))
            rounds.append({runner: runner.seconds_a_step(mode, steps) for runner in order})
        ratios = {
            label: statistics.median(each[runner] / each[plain] for each in rounds)
            for label, runner in others.items()
        }
        ratios["profiler"] = statistics.median(
            under_profiler(plain, mode, 2 * steps) / plain.seconds_a_step(mode, 2 * steps)
            for _ in range(3)
        )
        step = statistics.median(each[plain] for each in rounds)
        figures = ", ".join(f"{label} {ratio:.3f}" for label, ratio in ratios.items())
        print(f"{name} {execution} {mode}, {step * 1e3:.1f} ms: {figures} ({len(rounds)} rounds)")


def main(names=SECONDS, executions=EXECUTIONS, modes=MODES):
    keep_freed_memory()
    for name in names:
        for execution in executions:
            compare(name, execution, modes)
            keras.backend.clear_session()


if __name__ == "__main__":
    groups = [SECONDS, EXECUTIONS, MODES]
    main(*(models.chosen(each, *groups) for each in groups))
