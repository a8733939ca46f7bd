"""What the contract's tests share: a small model, and ways to see what was recorded of it."""

from functools import partial

from drivers import Dense, net

import layerclock
from layerclock import _core
from layerclock._frameworks.dispatch import framework_for

PATHS = ["first", "block", "block/inner", "block/last", "head"]


def nested(tap=lambda name: None, forward=None):
    block = net(inner=Dense(tap("inner")), last=Dense(tap("last")))
    return net(forward, first=Dense(tap("first")), block=block, head=Dense(tap("head")))


def trained(driver, description, steps=3, settings=None, **options):
    model = layerclock.instrument(driver.build(description), **settings or {})
    driver.train(model, steps, **options)
    return model


def steps_in(model):
    profile = layerclock.report(model)
    return profile.step.count + (0 if profile._only_warmup else profile.warmup)


def counts(model):
    """For each row: its calls a step, and the timed steps with its forward and backward pass."""
    return {
        row.path: (row.calls, *(each.count if each else 0 for each in (row.forward, row.backward)))
        for row in layerclock.report(model)
    }


class Spy:
    """Ops that note, as they and their gradients run, whom the model's latest record charges."""

    def __init__(self, driver):
        self.driver, self.payers = driver, {}

    def tap(self, name):
        noters = (partial(self.note, name, side) for side in (0, 1))
        return partial(
            self.driver.watched, **dict(zip(("forward", "backward"), noters, strict=True))
        )

    def instrument(self, description, **settings):
        model = layerclock.instrument(self.driver.build(description), **settings)
        self.session, self.start = framework_for(model).sessions[id(model)], _core.position()
        return model

    def note(self, name, side):
        records, journal = _core.read(self.start)[0], self.session.journal
        codes = records["code"][records["channel"] == journal.channel]
        charged = None
        if len(codes) and codes[-1] >= 0:
            payer, paths = journal.payers[codes[-1]], self.session.tree.timed_paths()
            charged = " ".join([payer.phase, *(paths[layer] for layer in payer.layers[-1:])])
        self.payers.setdefault(name, [None, None])[side] = charged


def both_passes(path):
    return [f"{each} {path}".strip() for each in ("forward", "backward")]
