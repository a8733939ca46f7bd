"""Is time charged to the right layer and pass? Plants known costs in a nested, branching model.

Usage: python benchmarks/attribution.py [eager] [graph] [xla]. Run it on a quiet machine.
"""

import sys

import keras
from costs import BATCH, COMPILE, Costly, spend_both_ways, stopwatch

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


def worst_error(execution):
    model = keras.Sequential([Costly("stem", on_weight=(0, 6)), Block(), Costly("head", (5, 0))])
    model.compile(keras.optimizers.SGD(1e-4), "mse", **COMPILE[execution])
    layerclock.instrument(model)
    step = stopwatch(lambda: model.train_on_batch(BATCH, BATCH), 31)
    product = step / sum(sum(costs) for path, costs in TRUTH.items() if "/" not in path)

    errors, profile = [], layerclock.report(model)
    for path, costs in TRUTH.items():
        measured = [
            each.median / product for each in (profile[path].forward, profile[path].backward)
        ]
        errors += [abs(m - c) / max(c, LEAST_COST) for m, c in zip(measured, costs, strict=True)]
        print(f"  {path:20} {measured[0]:5.1f} {measured[1]:5.1f}   true {costs[0]:2} {costs[1]:2}")
    print(f"{execution}: worst error {max(errors):.1%} (limit {LIMITS[execution]:.0%})")
    return max(errors)


if __name__ == "__main__":
    sys.exit(sum(worst_error(each) > LIMITS[each] for each in sys.argv[1:] or COMPILE))
