"""Made-up runs with noise, to compare."""

import random

from made_up import Script

COSTS = {
    "data": 1,
    "forward a": 10,
    "forward b": 5,
    "forward tiny": 0.01,
    "loss": 1,
    "backward b": 10,
    "backward a": 20,
    "optimizer": 3,
}


def run(costs=COSTS, seed=0, load=1.0, steps=30, jitter=0.05):
    """Each part has its own luck for the run, and for each step. A few steps stall."""
    rng = random.Random(seed)
    script = Script(dict.fromkeys(what.split()[1] for what in costs if " " in what))
    usual = {what: each * load * rng.uniform(0.93, 1.07) for what, each in costs.items()}
    for _ in range(steps):
        stall = rng.choice([1] * 20 + [3])
        script.step({w: each * stall * rng.lognormvariate(0, jitter) for w, each in usual.items()})
    return script.profile()
