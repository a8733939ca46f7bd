"""Is time charged to the right stage of `layerclock.mark`? Plants known costs in one long call.

Usage: python benchmarks/stages.py [eager] [graph] [xla]. Run it on a quiet machine.
"""

import functools
import statistics
import sys

import keras
import tensorflow as tf
from costs import BATCH, COMPILE, FEATURES, spend_both_ways, stopwatch

import layerclock

LIMIT = 0.10

# Products in each stage, forward and backward.
TRUTH = {"inputs": (6, 10), "weights": (9, 5), "skip": (4, 8), "last": (8, 4)}


class Staged(keras.Layer):
    def __init__(self, costs):
        super().__init__()
        self.costs, self.gain = costs, self.add_weight(shape=(FEATURES,), initializer="ones")

    def call(self, x):
        x = spend_both_ways(layerclock.mark(x, "inputs"), *self.costs["inputs"])
        x = layerclock.mark(x, "weights")
        x *= spend_both_ways(tf.convert_to_tensor(self.gain), *self.costs["weights"])
        x = layerclock.mark(x, "skip")
        skipped = spend_both_ways(x, *self.costs["skip"])  # its gradient goes round the next mark
        return skipped + spend_both_ways(layerclock.mark(x, "last"), *self.costs["last"])


def trained(costs, execution):
    """The model, and a stopwatch's seconds for a step."""
    model = layerclock.instrument(keras.Sequential([keras.layers.Dense(FEATURES), Staged(costs)]))
    model.compile(keras.optimizers.SGD(1e-6), "mse", **COMPILE[execution])
    return model, stopwatch(functools.partial(model.train_on_batch, BATCH, BATCH), 21)


def worst_error(execution):
    _, empty = trained(dict.fromkeys(TRUTH, (0, 0)), execution)
    model, full = trained(TRUTH, execution)
    product = (full - empty) / sum(map(sum, TRUTH.values()))
    profile, errors = layerclock.report(model), []
    layerclock.remove(model)
    print(f"{execution + ', in products':22}       true   layerclock")
    for name, costs in TRUTH.items():
        ours = [each.median / product for each in (profile[name].forward, profile[name].backward)]
        errors += [abs(measured / true - 1) for measured, true in zip(ours, costs, strict=True)]
        print(f"  {name:20}", *(f"{a:6.1f} {b:5.1f}" for a, b in (costs, ours)))
    return max(errors)


if __name__ == "__main__":
    worst = {
        execution: statistics.median(worst_error(execution) for _ in range(3))
        for execution in sys.argv[1:] or COMPILE
    }
    for execution, error in worst.items():
        print(f"{execution}, median of three: worst error {error:.1%} (limit {LIMIT:.0%})")
    sys.exit(max(worst.values()) > LIMIT)
