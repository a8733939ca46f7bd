"""The costs other than a step's time: a marker, compiling, many layers, memory and `report`.

Usage: python benchmarks/scaling.py [marker] [first] [layers] [growth] [report]
"""

import multiprocessing
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import keras
import models
from costs import COMPILE, stopwatch

import layerclock

EXECUTIONS = ("graph", "xla")


def in_new_process(function, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def marker():
    here = Path(__file__).parent
    with tempfile.TemporaryDirectory() as folder:
        sources = [here / "marker_cost.cc", here / "../src/cpp/recorder/recorder.cc"]
        compiler = [
            os.environ.get("CXX", "c++"),
            "-std=c++17",
            "-O3",
            f"-I{here}/../src/cpp/recorder",
        ]
        subprocess.run([*compiler, *sources, "-o", f"{folder}/cost"], check=True)
        bare, marked = map(float, subprocess.check_output(f"{folder}/cost").split())
    print(f"a marker: {marked:.1f} ns, {marked / bare:.2f}x a bare clock reading")


def _first_steps(name, execution, timed, steps):
    """The seconds of the first step, and the peak of resident memory in MB after them all."""
    warm, x, y = models.compiled("mlp", execution)
    layerclock.instrument(warm).train_on_batch(x, y)  # what happens once in a process
    layerclock.remove(warm)
    model, x, y = models.compiled(name, execution)
    start = time.perf_counter()
    (layerclock.instrument(model) if timed else model).train_on_batch(x, y)
    seconds = time.perf_counter() - start
    for _ in range(steps):
        model.train_on_batch(x, y)
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def first():
    """The better of two runs each."""
    for name in ("mobilenet", "resnet"):
        for execution in EXECUTIONS:
            runs = [in_new_process(_first_steps, name, execution, t, 10) for t in (0, 1, 1, 0)]
            plain, timed = ([*map(min, *pair)] for pair in (runs[::3], runs[1:3]))
            print(
                f"{name} {execution}: first step {timed[0] / plain[0]:.2f}x of {plain[0]:.1f} s, "
                f"peak memory {timed[1] / plain[1]:.3f}x of {plain[1]:.0f} MB"
            )


def _deep(count, timed):
    model = keras.Sequential([keras.Input((8,)), *(keras.layers.Dense(8) for _ in range(count))])
    model.compile("sgd", "mse", **COMPILE["graph"])
    x = keras.ops.ones((2, 8))
    start = time.perf_counter()
    if timed:
        layerclock.instrument(model)
    instrumenting = time.perf_counter() - start
    model.train_on_batch(x, x)
    return instrumenting, time.perf_counter() - start


def _deep_enough(*args):
    sys.setrecursionlimit(100_000)  # for Keras
    return _deep(*args)


def layers():
    for count in (200, 2000):
        (_, plain), (instrumenting, timed) = (
            in_new_process(_deep_enough, count, t) for t in (0, 1)
        )
        print(
            f"{count} layers, in ms a layer: instrument {instrumenting / count * 1e3:.3f}, "
            f"first step {timed / count * 1e3:.1f} against {plain / count * 1e3:.1f} untouched"
        )


def _resident_megabytes():
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return pages * resource.getpagesize() / 2**20


def growth():
    model, x, y = models.compiled("tiny", "xla")
    layerclock.instrument(model)
    sizes = []
    for steps in (10_000, 90_000):
        model.fit(models.repeated(x, y), steps_per_epoch=steps, shuffle=False, verbose=0)
        sizes.append(_resident_megabytes())
    print(f"resident memory: {sizes[0]:.1f} MB after 10,000 steps, {sizes[1]:.1f} after 100,000")


def report():
    model, x, y = models.compiled("resnet", "graph")
    layerclock.instrument(model)
    seconds = []
    for _ in range(3):
        model.fit(models.repeated(x, y), steps_per_epoch=10, shuffle=False, verbose=0)
        seconds.append(stopwatch(lambda: layerclock.report(model), 1))
    print(f"report on ResNet50: {statistics.median(seconds):.3f} s, at most {max(seconds):.3f} s")


PARTS = {each.__name__: each for each in (marker, first, layers, growth, report)}

if __name__ == "__main__":
    for part in models.chosen(PARTS):
        PARTS[part]()
