"""Small models, and the comparison of an instrumented model with its untouched twin."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

import layerclock

COMPILE = {
    "eager": {"run_eagerly": True, "jit_compile": False},
    "graph": {"jit_compile": False},
    "xla": {"jit_compile": True},
}
X = np.random.default_rng(0).normal(size=(8, 4)).astype("float32")
Y = np.random.default_rng(1).normal(size=(8, 1)).astype("float32")


def as_step(function, execution):
    if execution == "eager":
        return function
    return tf.function(function, jit_compile=execution == "xla")


def nested_model(execution="graph", name="net", **options):
    block = keras.Sequential(
        [layers.Dense(4, "tanh", name="inner"), layers.Dense(4, name="last")], name="block"
    )
    stack = [keras.Input((4,)), layers.Dense(4, name="first"), block, layers.Dense(1, name="head")]
    model = keras.Sequential(stack, name=name)
    model.compile("sgd", "mse", **COMPILE[execution], **options)
    return model


NESTED_PATHS = ["first", "block", "block/inner", "block/last", "head"]


def fit(model, **options):
    """Four steps an epoch."""
    return model.fit(X, Y, **{"batch_size": 2, "shuffle": False, "verbose": 0, **options})


def paths(profile):
    return [row.path for row in profile.layers]


def steps(profile):
    """All that ran, timed or not."""
    return profile.step.count + (0 if profile._only_warmup else profile.warmup)


def same_as_twin(run, exact=False):
    """`run(prepare)` passes its models through `prepare`, trains, and returns what to compare.

    Returns the models of the instrumented run.
    """
    results, models = [], []

    def instrument(model, **settings):
        models.append(model)
        return layerclock.instrument(model, **settings)

    for prepare in (lambda model, **_: model, instrument):
        keras.backend.clear_session(free_memory=False)
        keras.utils.set_random_seed(7)
        results.append([np.asarray(value) for value in keras.tree.flatten(run(prepare))])
    assert results[0]
    for expected, actual in zip(*results, strict=True):
        if exact:
            np.testing.assert_array_equal(actual, expected)
        else:
            np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-6)
    return models


def assert_timed(profile, *names):
    for name in names:
        assert profile[name].forward.median > 0, name
        assert profile[name].backward.median > 0, name
