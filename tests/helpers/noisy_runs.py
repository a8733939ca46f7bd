"""Made-up runs with noise, to compare."""

import random
from dataclasses import replace

from made_up import Script

from layerclock._model.run import Machine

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
QUIET = Machine("a processor", probe=26e-6, cpu=1.0, waiting=0.01, others=0.0)


def slowed(factor):
    """A machine on which a model takes `factor` times as long. The probe feels more of that."""
    return replace(QUIET, probe=QUIET.probe * factor ** (1 / 0.6))


def run(costs=COSTS, seed=0, load=1.0, steps=30, jitter=0.05, luck=0.07, machine=None, batch=8):
    """Each part has its own `luck` for the run, and `jitter` for each step. A few steps stall.

    By default, the `load` is the machine's.
    """
    rng = random.Random(seed)
    script = Script(dict.fromkeys(what.split()[1] for what in costs if " " in what))
    script.shape = (batch, 4)
    usual = {what: each * load * rng.uniform(1 - luck, 1 + luck) for what, each in costs.items()}
    for _ in range(steps):
        stall = rng.choice([1] * 20 + [3])
        script.step({w: each * stall * rng.lognormvariate(0, jitter) for w, each in usual.items()})
    return on(machine or slowed(load), script.profile())


def on(machine, profile):
    return replace(profile, _run=replace(profile._run, machine=machine))


WITH_SMALL_ROW = {"data": 5, "forward a": 30, "forward small": 5, "backward a": 50, "optimizer": 10}


def wandering(seed, steps, shifts=None):
    """The machine's load wanders by 4%, each part jitters by 6%, and one step in 50 is held up.

    `shifts` gives a part a factor, from one step to another.
    """
    rng, script, load = random.Random(seed), Script(["a", "small"]), 0.0
    for step in range(steps):
        load = 0.98 * load + rng.gauss(0, 0.008)
        costs = {what: x * rng.lognormvariate(load, 0.06) for what, x in WITH_SMALL_ROW.items()}
        for what, (factor, start, stop) in (shifts or {}).items():
            costs[what] *= factor if start <= step < stop else 1
        if rng.random() < 0.02:
            costs[rng.choice(list(costs))] += 60
        script.step(costs)
    return script.profile()
