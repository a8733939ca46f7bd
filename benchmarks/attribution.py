"""Is time charged to the right layer and pass? Plants known costs in a nested, branching model.

Usage: python benchmarks/attribution.py [eager] [graph] [xla]. Run it on a quiet machine.
"""

import functools
import re
import sys
import tempfile
from collections import Counter
from pathlib import Path

import keras
import tensorflow as tf
from costs import BATCH, COMPILE, Costly, spend_both_ways, stopwatch
from tensorflow.tsl.profiler.protobuf import xplane_pb2

import layerclock

LIMITS = {"eager": 0.20, "graph": 0.10, "xla": 0.10}
LEAST_COST = 4  # an error is relative to the true cost, or to this where that is smaller

# Products in each layer's forward and backward pass, children included.
TRUTH = {
    "stem": (0, 6),
    "block": (23, 27),
    "block/left": (6, 4),
    "block/right": (9, 11),
    "block/right/weights": (5, 7),
    "block/right/free": (0, 0),
    "block/right/inputs": (4, 4),
    "block/twice": (4, 6),
    "head": (5, 0),
}


class Block(keras.Model):
    def __init__(self):
        super().__init__(name="block")
        self.left, self.twice = Costly("left", (6, 4)), Costly("twice", (2, 3))
        parts = [Costly("weights", on_weight=(5, 7)), Costly("free"), Costly("inputs", (4, 4))]
        self.right = keras.Sequential(parts, name="right")

    def call(self, x):
        joined = self.twice(self.left(x) + self.right(x))
        return self.twice(spend_both_ways(joined, 4, 6))


def profiler_seconds(step, steps=5):
    """The time of each op in TensorFlow's profiler, by its name with the scopes around it."""
    with tempfile.TemporaryDirectory() as folder:
        with tf.profiler.experimental.Profile(folder):
            for _ in range(steps):
                step()
        (path,) = Path(folder).rglob("*.xplane.pb")
        space = xplane_pb2.XSpace.FromString(path.read_bytes())
    seconds = Counter()
    for plane in space.planes:
        for event in (event for line in plane.lines for event in line.events):
            seconds[plane.event_metadata[event.metadata_id].name] += (
                event.duration_ps / 1e12 / steps
            )
    return seconds


def by_op_name(seconds, path):
    """A layer's forward and backward time, as one would add it up from the ops' names."""
    scope = re.compile("".join(rf"(^|/){name}(_\d+)?(?=/)" for name in path.split("/")))
    own = {name: each for name, each in seconds.items() if scope.search(name)}
    backward = sum(each for name, each in own.items() if "gradient_tape" in name)
    return sum(own.values()) - backward, backward


def worst_errors(execution):
    """Those of layerclock and of TensorFlow's profiler."""
    model = keras.Sequential([Costly("stem", on_weight=(0, 6)), Block(), Costly("head", (5, 0))])
    model.compile(keras.optimizers.SGD(1e-4), "mse", **COMPILE[execution])
    step = functools.partial(model.train_on_batch, BATCH, BATCH)
    products = sum(sum(costs) for path, costs in TRUTH.items() if "/" not in path)

    untouched_product = stopwatch(step, 5) / products
    ops = profiler_seconds(step)
    layerclock.instrument(model)
    product = stopwatch(step, 21) / products
    profile = layerclock.report(model)
    layerclock.remove(model)

    errors = []
    print(f"{execution + ', in products':22}       true   layerclock     profiler")
    for path, costs in TRUTH.items():
        ours = [each.median / product for each in (profile[path].forward, profile[path].backward)]
        theirs = [each / untouched_product for each in by_op_name(ops, path)]
        errors.append([_error(measured, costs) for measured in (ours, theirs)])
        print(f"  {path:20}", *(f"{a:6.1f} {b:5.1f}" for a, b in (costs, ours, theirs)))
    ours, theirs = map(max, zip(*errors, strict=True))
    print(f"worst error {ours:.1%} (limit {LIMITS[execution]:.0%}), the profiler's {theirs:.1%}")
    return ours, theirs


def _error(measured, costs):
    return max(abs(m - c) / max(c, LEAST_COST) for m, c in zip(measured, costs, strict=True))


if __name__ == "__main__":
    sys.exit(sum(worst_errors(each)[0] > LIMITS[each] for each in sys.argv[1:] or COMPILE))
