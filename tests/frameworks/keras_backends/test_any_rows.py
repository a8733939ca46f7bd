"""A model has the same rows on every backend."""

import keras
from keras import layers, ops
from keras_models import STACK_PATHS, X, Y, compiled, fit, paths, stack

import layerclock


def rows(model):
    return [(row.path, row.type, row.params) for row in layerclock.report(model)]


def test_a_sequential_model():
    fit(model := layerclock.instrument(stack(), fused=False))
    profile = layerclock.report(model)
    assert (profile.model, paths(profile), profile.batch_shape) == ("stack", STACK_PATHS, (4, 4))
    assert [row.params for row in profile] == [20, 36, 20, 0, 16, 5]
    assert [row.output_shape[1:] for row in profile] == [(4,)] * 5 + [(1,)]
    assert {(row.calls, row.forward.count, row.backward.count) for row in profile} == {(1, 3, 3)}


def test_a_functional_model_with_an_operation_a_shared_layer_and_an_rnn():
    inputs, shared = keras.Input((4,)), layers.Dense(4, name="shared")
    x = layers.Reshape((2, 2), name="steps")(shared(shared(inputs)) * inputs)
    model = compiled(keras.Model(inputs, layers.SimpleRNN(1, name="rnn")(x)))
    fit(layerclock.instrument(model, fused=False))
    assert rows(model) == [
        ("shared", "Dense", 20),
        ("multiply", "Multiply", 0),
        ("steps", "Reshape", 0),
        ("rnn", "SimpleRNN", 4),
    ]
    assert [layerclock.report(model)[name].calls for name in ("shared", "multiply")] == [2, 1]


def test_a_subclassed_model_that_is_built_late_and_has_a_region():
    class Model(keras.Model):
        def build(self, _):
            self.blocks = [layers.Dense(4, name=f"block_{i}") for i in range(2)]
            self.heads = {"only": layers.Dense(1, name="head")}

        def call(self, x):
            for block in self.blocks:
                x = block(x)
            with layerclock.region("squash"):
                x = ops.tanh(x)
            return self.heads["only"](x)

    model = layerclock.instrument(compiled(Model()), fused=False)
    fit(model)
    profile = layerclock.report(model)
    assert paths(profile) == ["block_0", "block_1", "squash", "head"]
    assert {(row.calls, row.backward.count) for row in profile} == {(1, 3)}
    assert profile["head"].output_shape[1:] == (1,)


def test_a_sum_has_a_backward_pass_unless_all_before_it_is_frozen():
    x = keras.Input((4,))
    hidden = layers.Dense(4)(layers.Add(name="early")([x, x]))
    model = compiled(keras.Model(x, layers.Add(name="late")([hidden, layers.Dense(4)(hidden)])))
    fit(layerclock.instrument(model))
    profile = layerclock.report(model)
    assert (bool(profile["early"].backward), bool(profile["late"].backward)) == (False, True)


def test_depth_and_only():
    model = stack()
    for settings, expected in (
        ({"depth": 1}, ["first", "block", "head"]),
        ({"only": "h*"}, ["head"]),
    ):
        layerclock.instrument(model, **settings).train_on_batch(X, Y)
        assert paths(layerclock.report(model)) == expected


def test_the_layers_that_never_do_anything_are_known():
    idle = [layers.Identity(name="same"), layers.Dropout(0.0, name="never")]
    busy = [layers.Dropout(0.5, name="drop"), layers.Dense(1, name="head")]
    model = compiled(keras.Sequential([keras.Input((4,)), layers.Dense(4), *idle, *busy]))
    fit(layerclock.instrument(model), validation_data=(X, Y))
    assert [row.path for row in layerclock.report(model) if row._returns_input] == ["same", "never"]
