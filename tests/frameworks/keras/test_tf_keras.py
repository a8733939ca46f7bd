"""Models of the legacy `tf_keras`."""

import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from support import COMPILE, NESTED_PATHS, X, Y, assert_timed, fit, paths, same_as_twin, steps
from tf_keras import layers

import layerclock


def nested_model(execution="graph", optimizer="adam", **options):
    tf_keras.utils.set_random_seed(3)
    inner = [layers.Dense(4, "tanh", name="inner"), layers.BatchNormalization(name="last")]
    block = tf_keras.Sequential(inner, name="block")
    stack = [
        tf_keras.Input((4,)),
        layers.Dense(4, name="first"),
        block,
        layers.Dense(1, name="head"),
    ]
    model = tf_keras.Sequential(stack, name="net")
    model.compile(optimizer, "mse", ["mae"], **COMPILE[execution], **options)
    return model


@pytest.mark.parametrize("steps_per_execution", [1, 2])
def test_fit_trains_the_same_and_is_timed(compiled, steps_per_execution):
    def run(prepare):
        model = prepare(nested_model(compiled, steps_per_execution=steps_per_execution))
        history = fit(model, epochs=2, validation_data=(X, Y)).history
        return [history, model.get_weights(), model.predict(X, batch_size=2, verbose=0)]

    (model,) = same_as_twin(run)
    profile = layerclock.report(model)
    assert (paths(profile), profile.execution, steps(profile)) == (NESTED_PATHS, compiled, 8)
    assert_timed(profile, *NESTED_PATHS)
    assert {row.calls for row in profile} == {1}
    assert [name for name, timing in profile.phases.items() if not timing] == ["reduce"]
    counts = {name: len(seconds) for name, _, seconds in profile.lifecycle.get_stats()}
    assert [counts[name] for name in ("fit", "epoch", "valid", "train_step")] == [1, 2, 2, 8]
    assert [steps(layerclock.report(model, mode)) for mode in ("test", "predict")] == [8, 4]


def test_eager_steps_with_a_legacy_optimizer():
    def run(prepare):
        model = prepare(nested_model("eager", tf_keras.optimizers.legacy.Adam()))
        return [fit(model).history, model.get_weights()]

    profile = layerclock.report(*same_as_twin(run, exact=True))
    assert_timed(profile, *NESTED_PATHS)
    assert (profile.execution, profile.phases.optimizer.count) == ("eager", 3)


class Branching(layers.Layer):
    def __init__(self):
        super().__init__(name="branching")
        self.dense = layers.Dense(4, name="dense")

    def call(self, x):
        x = self.dense(x)
        if tf.reduce_sum(x) > 0:
            x = -x
        for _ in tf.range(2):
            x = tf.tanh(x)
        return x


class Subclassed(tf_keras.Model):
    def __init__(self):
        super().__init__()
        self.branching = Branching()

    def call(self, x):
        x = self.branching(x)
        return x if tf.reduce_max(x) > 0 else x + 1


def test_autograph_still_converts_the_users_methods(compiled):
    def run(prepare):
        tf_keras.utils.set_random_seed(3)
        model = prepare(Subclassed())
        model.compile("sgd", "mse", **COMPILE[compiled])
        return [fit(model).history, model.get_weights()]

    assert_timed(layerclock.report(*same_as_twin(run)), "branching", "branching/dense")


def test_a_functional_model_with_an_operation_and_an_rnn(tmp_path):
    inputs = tf_keras.Input((4,))
    sequence = tf.expand_dims(layers.Dense(4, name="dense")(inputs) + inputs, -1)
    model = tf_keras.Model(inputs, layers.GRU(1, name="gru")(sequence))
    model.compile("sgd", "mse")
    model.train_on_batch(X, Y)
    untouched = model.train_function
    fit(layerclock.instrument(model, every=2), epochs=2)
    profile = layerclock.report(model)
    assert [row.type for row in profile] == ["Dense", "TFOpLambda", "TFOpLambda", "GRU"]
    assert_timed(profile, "dense", "gru")

    model.save(tmp_path / "saved")
    assert b"Layerclock" not in (tmp_path / "saved/saved_model.pb").read_bytes()
    layerclock.remove(model)
    assert model.train_function is untouched


def test_replicas():
    """Collective ops would meet those of other tests' strategies."""
    with tf.distribute.MirroredStrategy(
        ["CPU:0", "CPU:1"], tf.distribute.ReductionToOneDevice()
    ).scope():
        model = layerclock.instrument(nested_model())
    fit(model)
    first, second = layerclock.report(model).replicas
    assert_timed(first, *NESTED_PATHS)
    assert_timed(second, *NESTED_PATHS)


@pytest.mark.parametrize(("window", "count"), [(None, 8), ((2, 5), 3)])
def test_the_callback(window, count, capsys):
    timer = layerclock.Callback(steps=window)
    fit(nested_model(), epochs=2, validation_data=(X, Y), callbacks=[timer])
    assert (timer.profile.mode, steps(timer.profile)) == ("train", count)
    assert "Slowest: " in capsys.readouterr().out


def test_ops_and_sweep_leave_the_model_as_it_was():
    model = nested_model()
    weights = model.get_weights()
    found = layerclock.ops(model, X, Y, "first")
    assert any("MatMul" in op.type for op in found["first"].backward.ops)
    result = layerclock.sweep(model.get_layer("first"), units=[2, 4], budget=0.01, progress=False)
    assert [point.row.params for point in result] == [10, 20]
    options = {"dtype": ["float32", "float64"], "budget": 0.01, "progress": False}
    result = layerclock.sweep(model.get_layer("block"), **options)
    assert [point.error for point in result] == [None, None]
    np.testing.assert_equal(model.get_weights(), weights)


def test_the_run_command(tmp_path):
    script, saved = tmp_path / "train.py", tmp_path / "profile.json"
    script.write_text(
        "import os; os.environ['TF_USE_LEGACY_KERAS'] = '1'\n"
        "import tensorflow as tf\n"
        "model = tf.keras.Sequential([tf.keras.layers.Dense(1, name='head')])\n"
        "assert 'tf_keras' in type(model).__module__\n"
        "model.compile('sgd', 'mse')\n"
        "for _ in range(2): model.fit(tf.ones((8, 4)), tf.ones((8, 1)), batch_size=2, verbose=0)\n"
    )
    subprocess.run([sys.executable, "-m", "layerclock", "run", "-o", saved, script], check=True)
    profile = layerclock.load(saved)
    assert (steps(profile), len(profile.lifecycle.get_stats("fit")[2])) == (8, 2)
    assert_timed(profile, "head")


@pytest.mark.parametrize("optimizers", [tf_keras.optimizers, tf_keras.optimizers.legacy])
def test_costs_include_the_state_of_either_kind_of_optimizer(optimizers):
    fit(model := layerclock.instrument(nested_model(optimizer=optimizers.Adam()), costs=True))
    first = layerclock.report(model)["first"]
    assert (first.forward_flops, first._memory.optimizer) == (2 * 2 * 4 * 4, 2 * first.param_bytes)
