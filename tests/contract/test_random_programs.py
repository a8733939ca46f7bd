"""Random programs, against a simple model of the rows and counts that they should give."""

import contextlib
import random
from collections import Counter

import pytest
from drivers import Dense, net
from observing import counts

import layerclock


class Failure(Exception):
    pass


class Program:
    """`tree` is the model as nested dicts, with None for a `Dense`."""

    def __init__(self, driver, seed):
        self.driver, self.random, self.failing = driver, random.Random(seed), False
        self.tree = {"a": None, "b": {"a": None, "c": None}, "z": None}
        self.model = layerclock.instrument(driver.build(self.described(self.tree)))
        driver.train(self.model, 1)  # the warm-up
        self.reset()

    def described(self, tree):
        if tree is None:
            return Dense(self.tap)
        return net(**{name: self.described(part) for name, part in tree.items()})

    def tap(self, x):
        if self.failing:
            raise Failure
        return x

    def paths(self, tree, prefix=""):
        for name, part in (tree or {}).items():
            yield prefix + name
            yield from self.paths(part, f"{prefix}{name}/")

    def some_container(self):
        tree, layer = self.tree, self.model
        while (inner := [name for name in tree if tree[name]]) and self.random.random() < 0.5:
            name = self.random.choice(inner)
            tree, layer = tree[name], getattr(layer, name)
        return tree, layer

    def count(self, calls):
        self.steps += 1
        self.calls.update(calls)
        self.ran.update(set(calls))

    # What a program may do

    def reset(self):
        layerclock.reset(self.model)
        self.steps, self.calls, self.ran = 0, Counter(), Counter()

    def call(self):
        self.driver.train(self.model, 1)
        self.count(list(self.paths(self.tree)))

    def call_each_part(self):
        def forward(x):
            for name in self.tree:
                x = getattr(self.model, name)(x)
            return x

        self.driver.train(self.model, 1, forward=forward)
        self.count(list(self.paths(self.tree)))

    def block_with_a_region(self):
        times = self.random.randint(1, 3)

        def forward(x):
            for _ in range(times):
                x = self.model(x)
            with layerclock.region("penalty"):
                return x * x

        self.driver.train(self.model, 1, forward=forward, around=layerclock.step)
        self.count([*list(self.paths(self.tree)) * times, "penalty"])

    def fail(self):
        self.failing = True
        with pytest.raises(Failure):
            around = self.random.choice([contextlib.nullcontext, layerclock.step])
            self.driver.train(self.model, 1, around=around)
        self.failing = False

    def put(self):
        (tree, layer), name = self.some_container(), self.random.choice("abcd")
        tree[name] = self.random.choice([None, None, {self.random.choice("abcd"): None}])
        self.driver.put(layer, name, self.described(tree[name]))

    def delete(self):
        tree, layer = self.some_container()
        if len(tree) > 1:
            del tree[name := self.random.choice(list(tree))]
            self.driver.delete(layer, name)

    def wrap(self):
        tree, layer = self.some_container()
        name = self.random.choice(list(tree))
        tree[name] = {name: tree[name]}
        self.driver.put(layer, name, net(**{name: getattr(layer, name)}))

    def check(self):
        if self.steps:
            expected = dict.fromkeys(self.paths(self.tree), (0, 0, 0))
            expected |= {path: (self.calls[path] / ran, ran, ran) for path, ran in self.ran.items()}
            profile = layerclock.report(self.model)
            assert (counts(self.model), profile.step.count, profile.dropped) == (
                expected,
                self.steps,
                0,
            )


ACTIONS = {
    Program.call: 4,
    Program.call_each_part: 2,
    Program.block_with_a_region: 2,
    Program.fail: 1,
    Program.put: 3,
    Program.delete: 2,
    Program.wrap: 1,
    Program.reset: 1,
    Program.check: 1,
}


@pytest.mark.parametrize("seed", range(8))
def test_rows_and_counts(eager, seed):
    program = Program(eager, seed)
    for action in program.random.choices(list(ACTIONS), list(ACTIONS.values()), k=30):
        action(program)
    program.call()
    program.check()
