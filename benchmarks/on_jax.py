"""JAX: overhead beside jax.profiler, whether any bit changes, and rows against planted costs.

Usage: python benchmarks/on_jax.py [overhead] [planted]. Run it on a quiet machine.
It needs Equinox and Optax.
"""

import sys

import equinox as eqx
import jax
import numpy as np
import planted_rows
import turns
from jax_training import Cnn, Costly, Trainer, Transformer, planted_step
from planted_rows import LIMIT, SIDE

import layerclock

SECONDS, TURN_SECONDS = 60, 0.2
MODELS = {
    "transformer": (Transformer, (4, 256), (8, 64)),
    "cnn": (Cnn, (32, 64, 64, 128), (16, 3, 32, 32)),
    "tiny transformer": (Transformer, (4, 32), (2, 8)),
}
# Products in each pass. `stack` is a scan of three, and its checkpoint repeats the forward pass.
TRUTH = {"stem": (6, 10), "stack": (12, 18), "head": (4, 14)}


def overhead(name):
    settings = {"untouched": {}, "control": {}, "layerclock": {"every": 1}}
    settings["every=100"] = {"every": 100}
    trainers = {label: Trainer(*MODELS[name], **each) for label, each in settings.items()}
    for trainer in trainers.values():
        trainer.seconds(4)
    plain, timed = trainers["untouched"], trainers["layerclock"]
    differing, profile = timed.differs_from(plain), layerclock.report(timed.model)
    print(f"{name}: fused={profile.fused}, and after 4 steps {differing} arrays differ")
    steps = max(2, round(TURN_SECONDS / plain.seconds(2)))
    turns.compare(lambda each: trainers[each].seconds(steps), list(trainers)[1:], SECONDS)
    profiled = {"untouched": plain.seconds, "jax.profiler": plain.seconds_under_profiler}
    turns.compare(lambda each: profiled[each](5 * steps), ["jax.profiler"], 0)
    for trainer in trainers.values():
        layerclock.remove(trainer.model)
    return differing


class Planted(eqx.Module):
    stem: Costly
    stack: Costly
    head: Costly

    def __call__(self, x):
        body = jax.checkpoint(lambda x, layer: (jax.numpy.tanh(layer(x)), None))
        return self.head(jax.lax.scan(body, self.stem(x), self.stack)[0])


def worst_error():
    x, matrix = jax.device_put(np.random.default_rng(0).normal(size=(2, SIDE, SIDE)) * SIDE**-0.5)
    stack = Costly(jax.numpy.stack([matrix] * 3), (4, 2))
    model = Planted(Costly(matrix, (6, 10)), stack, Costly(matrix, (4, 14)))
    step = jax.jit(planted_step)

    def train(steps):
        for _ in range(steps):
            results = step(model, x)
        jax.block_until_ready(results)

    return planted_rows.worst_error(model, train, TRUTH)


if __name__ == "__main__":
    turns.keep_freed_memory()
    parts = sys.argv[1:] or ["overhead", "planted"]
    differing = sum(map(overhead, MODELS)) if "overhead" in parts else 0
    sys.exit(bool(differing) or ("planted" in parts and worst_error() > LIMIT))
