"""Small Keras models that run on any backend."""

import keras
import numpy as np
from keras import layers

X = np.random.default_rng(0).normal(size=(16, 4)).astype("float32")
Y = X[:, :1] ** 2


def compiled(model, **options):
    model.compile("adam", "mse", metrics=["mae"], **options)
    return model


def stack(**options):
    """The same weights and dropout each time."""
    keras.utils.set_random_seed(0)
    inner = [layers.Dense(4, "tanh", name="inner"), layers.Dropout(0.2, name="drop")]
    block = keras.Sequential([*inner, layers.BatchNormalization(name="norm")], name="block")
    parts = [layers.Dense(4, name="first"), block, layers.Dense(1, name="head")]
    return compiled(keras.Sequential([keras.Input((4,)), *parts], name="stack"), **options)


STACK_PATHS = ["first", "block", "block/inner", "block/drop", "block/norm", "head"]


def fit(model, epochs=1, **options):
    """Four batches an epoch."""
    return model.fit(X, Y, batch_size=4, epochs=epochs, shuffle=False, verbose=0, **options)


def paths(profile):
    return [row.path for row in profile]


def steps(profile):
    return profile.step.count + (0 if profile._only_warmup else profile.warmup)


def phases(profile):
    return {name for name, timing in profile.phases.items() if timing} - {"other"}


def values(model):
    return [np.array(each.numpy()) for each in (*model.variables, *model.optimizer.variables)]
