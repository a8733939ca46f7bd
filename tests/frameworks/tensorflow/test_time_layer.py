"""`time_layer` and `sweep` on real layers: what runs, and what is left as it was."""

import random

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from ordering import Working, charges, work, working
from support import X, fit, nested_model, steps

import layerclock
from layerclock._frameworks.tensorflow.session import sessions

BRIEF = {"budget": 0.01}


@pytest.fixture(autouse=True)
def noise_is_no_fault(complaints):
    yield
    complaints[:] = [message for message in complaints if "is noisy" not in message]


def time_layer(*args, **options):
    return layerclock.time_layer(*args, **BRIEF, **options)


def sweep(*args, **options):
    return layerclock.sweep(*args, **BRIEF, progress=False, **options)


def test_it_returns_a_row_and_does_not_build_the_layer(compiled):
    layer = layers.Conv2D(4, 3, name="conv")
    state = random.getstate()
    row = time_layer(layer, (2, 8, 8, 3), execution=compiled)
    assert (row.path, row.type, row.params, row.output_shape) == (
        "conv",
        "Conv2D",
        112,
        (2, 6, 6, 4),
    )
    assert row.forward.count == row.backward.count >= 3
    assert str(row).startswith("conv (Conv2D): forward ")
    assert (layer.built, layer.weights, random.getstate(), sessions) == (False, [], state, {})


class Witness(keras.Layer):
    """Notes what really runs."""

    def build(self, shape):
        self.scale = self.add_weight((), "ones")

    def call(self, x, training=False):
        def noting(what, value):
            def note(value):
                Witness.seen.append((what, value.dtype.name, training))
                return value

            return tf.ensure_shape(
                tf.numpy_function(note, [value], value.dtype, False), value.shape
            )

        @tf.custom_gradient
        def scaled(x, scale):
            return noting("forward", x), lambda dy: (
                noting("input", dy),
                noting("weight", dy)[0, 0],
            )

        return scaled(x, tf.cast(self.scale, x.dtype))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, {(what, "float32", True) for what in ("forward", "input", "weight")}),
        ({"input_gradient": False}, {(what, "float32", True) for what in ("forward", "weight")}),
        ({"training": False}, {("forward", "float32", False)}),
        ({"training": False, "dtype": "mixed_float16"}, {("forward", "float16", False)}),
        ({"training": False, "dtype": tf.float64}, {("forward", "float64", False)}),
    ],
)
def test_the_options_decide_what_runs(options, expected):
    block = keras.Sequential([keras.Input((4,)), Witness()])
    Witness.seen = []
    row = time_layer(block, (8, 4), **options)
    assert set(Witness.seen) == expected
    assert (row.backward is None) == ("training" in options)
    assert keras.config.dtype_policy().name == block.layers[0].dtype_policy.name == "float32"


def test_xla_cannot_fold_either_pass_away():
    layer = layers.Dense(64, name="dense")
    with pytest.MonkeyPatch.context() as patch:
        programs = []
        patch.setattr(
            "layerclock._microbench.sweeping.take_rounds",
            lambda trials, _: programs.append(
                (run := trials[0].bench)._step.experimental_get_compiler_ir(*run._arguments)(
                    "optimized_hlo"
                )
            ),
        )
        time_layer(layer, (64, 64), execution="xla")
    assert programs[0].count(" dot(") == 3


def test_the_ballast_is_read_outside_the_layer(compiled, monkeypatch):
    found = {}

    def look(trials, _):
        run = trials[0].bench
        found.update(charges(run._model, run.step, compiled))

    monkeypatch.setattr("layerclock._microbench.sweeping.take_rounds", look)
    for name in ("reduce_min", "reduce_max"):
        monkeypatch.setattr(tf, name, lambda x, name=name: tf.reduce_sum(work(x, name)))
    time_layer(Working(name="a"), (8, 4), execution=compiled)
    assert found == working("a") | {"reduce_min": {"nobody"}, "reduce_max": {"other"}}


def test_a_layer_of_a_model_and_its_recording_are_left_as_they_were():
    norm, drop = layers.BatchNormalization(), layers.Dropout(0.5, activity_regularizer="l2")
    model = keras.Sequential([keras.Input((4,)), norm, drop, layers.Dense(1)])
    model.compile("sgd", "mse")
    layerclock.instrument(model)
    model(X)
    before, losses = [variable.numpy() for variable in model.variables], drop.losses
    for layer in (norm, drop, model):
        time_layer(layer, (8, 4))
    np.testing.assert_equal([variable.numpy() for variable in model.variables], before)
    assert list(map(id, drop.losses)) == list(map(id, losses))
    assert layerclock.report(model).mode == "predict"
    fit(model)
    assert steps(layerclock.report(model)) == 4


def test_a_built_layer_is_copied_for_an_input_that_it_cannot_take():
    layer = nested_model().get_layer("first")
    assert time_layer(layer, (8, 16)).params == 68
    assert layer.count_params() == 20


def test_blocks_are_copied_too():
    inputs = keras.Input((4,))
    functional = keras.Model(inputs, layers.Dense(2)(inputs) * 2)
    assert time_layer(functional, (8, 4), dtype="float16").params == 10
    assert time_layer(nested_model(), (8, 16)).params == 68 + 20 + 20 + 5


class Scale(tf.Module):
    def __call__(self, x):
        if not hasattr(self, "factor"):
            self.factor = tf.Variable(2.0)
        return x * self.factor


@pytest.mark.parametrize(
    ("make", "given", "output_shape"),
    [
        (layers.Add, [(2, 3), (2, 3)], (2, 3)),
        (lambda: layers.MultiHeadAttention(2, 4), [(2, 5, 8), (2, 7, 8)], (2, 5, 8)),
        (
            lambda: layers.MultiHeadAttention(2, 4),
            {"value": (2, 7, 8), "query": (2, 5, 8)},
            (2, 5, 8),
        ),
        (lambda: layers.Embedding(10, 4), (2, 3), (2, 3, 4)),
        (lambda: layers.Dense(3), X, (8, 3)),
        (layers.Concatenate, [tf.constant(X), (8, 1)], (8, 5)),
        (Scale, tf.TensorShape([2, 3]), (2, 3)),
    ],
)
def test_inputs(make, given, output_shape):
    row = time_layer(make(), given)
    assert (row.output_shape, bool(row.backward)) == (output_shape, True)


def test_a_layer_without_a_config_is_timed_once_it_is_built():
    class Applying(keras.Layer):
        def __init__(self, function):
            super().__init__()
            self.function, self.inner = function, layers.Dense(2)

        def call(self, x):
            return self.function(self.inner(x))

    layer = Applying(object.__new__(type("Square", (), {"__call__": lambda _, x: x * x})))
    with pytest.raises(layerclock.LayerclockError, match="Build it for this input first"):
        time_layer(layer, (8, 4))
    layer(X)
    assert time_layer(layer, (8, 4)).params == 10


@pytest.mark.parametrize(
    ("given", "options", "error", "message"),
    [
        ((None, 4), {}, ValueError, "the batch size included"),
        (8, {}, TypeError, "takes a shape"),
        ((8, 4), {"execution": "eager"}, ValueError, "'graph' or 'xla'"),
        ((8, 4), {"dtype": "flot"}, ValueError, "is no dtype"),
        ((8, 4), {"budget": 0}, ValueError, "above 0"),
        ((8,), {}, ValueError, "min_ndim=2"),
    ],
)
def test_misuse(given, options, error, message):
    with pytest.raises(error, match=message):
        layerclock.time_layer(layers.Dense(2), given, **options)
    assert not sessions


def test_a_sweep_varies_a_layer_of_a_model_and_keeps_errors():
    layer = layers.Conv2D(4, 3, use_bias=False)
    model = keras.Sequential([keras.Input((8, 8, 3)), layer])
    result = sweep(layer, filters=[0, 2], input_channels=[1, 5], kernel_size=(1, 2))
    assert [tuple(point.values.values()) for point in result] == [(0, 1), (0, 5), (2, 1), (2, 5)]
    assert [point.row and point.row.params for point in result] == [None, None, 4, 20]
    assert result.points[3].input_shape == (32, 8, 8, 5)
    assert "Invalid value for argument `filters`" in result.points[0].error
    assert (model.count_params(), sessions) == (108, {})


def test_a_sweep_over_a_factory_shapes_and_executions():
    result = sweep(layers.Dense, [(2, 3), (4, 5)], units=2, execution=["graph", "xla"])
    assert [(p.row.params, p._facts["execution"]) for p in result] == [
        (8, "graph"),
        (8, "xla"),
        (12, "graph"),
        (12, "xla"),
    ]


def test_channels_come_first_where_the_layer_says_so():
    layer = layers.ZeroPadding2D(data_format="channels_first")
    result = sweep(layer, (None, 3, 4, 4), input_channels=[5], batch_size=2)
    assert result.points[0].input_shape == (2, 5, 4, 4)


def test_a_sweep_refuses_what_would_fail_at_every_point():
    layer = nested_model().get_layer("first")
    with pytest.raises(TypeError, match=r"no argument 'unit'.*units"):
        sweep(layer, unit=[1, 2])
    with pytest.raises(ValueError, match="Nothing varies"):
        sweep(layer, units=2)
    with pytest.raises(ValueError, match="empty list"):
        sweep(layer, units=[])
    for unplaced in (layers.Dense, layers.Dense(2)):
        with pytest.raises(ValueError, match="Pass input_shape"):
            sweep(unplaced, units=[1, 2])
