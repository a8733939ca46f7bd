"""Misuse gets a clear error, and no fault ends or changes training."""

import sys
import threading
from functools import partial

import keras
import numpy as np
import pytest
import tensorflow as tf
from interrupts import interrupted_at
from support import COMPILE, X, Y, fit, nested_model, same_as_twin, steps

import layerclock
from layerclock import LayerclockError, UnknownNameError, _core
from layerclock._analysis.collector import collector
from layerclock._frameworks.tensorflow import private_keras
from layerclock._frameworks.tensorflow.markers import edges, function_calls, preflight
from layerclock._frameworks.tensorflow.op import compiler_hook
from layerclock._runtime import tracker


@pytest.mark.parametrize(
    "call", [layerclock.instrument, layerclock.report, layerclock.reset, layerclock.remove]
)
def test_not_a_model(call):
    with pytest.raises(TypeError, match=r"needs a Keras model.*given a builtins\.str"):
        call("model")
    with pytest.raises(TypeError, match="the class Sequential, not an instance"):
        call(keras.Sequential)


def test_module_that_cannot_be_called():
    with pytest.raises(TypeError, match="no __call__"):
        layerclock.instrument(tf.Module())


def test_nothing_to_report():
    model = nested_model()
    for call in (layerclock.report, layerclock.reset):
        with pytest.raises(LayerclockError, match=r"not instrumented. Call layerclock\.instrument"):
            call(model)
    layerclock.instrument(model)
    with pytest.raises(LayerclockError, match=r"No step of 'net' has been timed\. Run fit"):
        layerclock.report(model)
    model(X)
    with pytest.raises(LayerclockError, match=r"No train step.*mode='predict'"):
        layerclock.report(model, "train")
    with pytest.raises(ValueError, match="'train', 'test' or 'predict', not 'fit'"):
        layerclock.report(model, "fit")


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"depth": 0}, ValueError, "depth must be 1 or more"),
        ({"depth": 1.5}, TypeError, "whole number"),
        ({"only": []}, ValueError, "only is empty"),
        ({"only": [3]}, TypeError, "patterns of layer paths"),
        (
            {"only": "inner"},
            UnknownNameError,
            "matches no layer path. The nearest are 'block/inner'",
        ),
        ({"only": "block/*", "depth": 1}, UnknownNameError, "only layers below depth=1"),
    ],
)
def test_bad_settings_lose_nothing(settings, error, message):
    model = layerclock.instrument(nested_model())
    model(X)
    with pytest.raises(error, match=message):
        layerclock.instrument(model, **settings)
    assert steps(layerclock.report(model)) == 1


def test_a_pattern_is_checked_once_the_model_is_built():
    model = layerclock.instrument(keras.Sequential([keras.layers.Dense(1, name="a")]), only="b")
    model(X)
    assert "only='b' matches no layer path. The nearest are 'a'." in layerclock.report(model).notes


@pytest.mark.parametrize("device", ["TPU", "GPU"])
def test_an_accelerator_without_cuda_is_refused_before_training(monkeypatch, device):
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: [kind] * (kind == device))
    monkeypatch.setattr(tf.sysconfig, "get_build_info", lambda: {"is_cuda_build": False})
    with pytest.raises(LayerclockError, match="set_visible_devices"):
        layerclock.instrument(nested_model())


def test_another_backend_is_refused(monkeypatch):
    model = nested_model()
    monkeypatch.setattr(keras.backend, "backend", lambda: "numpy")
    with pytest.raises(LayerclockError, match="Set KERAS_BACKEND to one of"):
        layerclock.instrument(model)


def test_a_private_name_that_has_gone_is_one_clear_error(monkeypatch):
    model, call = nested_model(), keras.Layer.__call__
    monkeypatch.delattr(private_keras.LIBRARY.trainer, "_autoconvert_optionals")
    with pytest.raises(LayerclockError, match="cannot hook into this TensorFlow and Keras"):
        layerclock.instrument(model)
    assert keras.Layer.__call__ is call


@pytest.mark.parametrize(
    ("owner", "name", "value", "message"),
    [
        (tf, "__version__", "2.3.0", r"supports TensorFlow 2\.\d+ to 2\.22, and this is 2\.3\.0"),
        (tf, "__version__", "2.23.0-rc1", r"and this is 2\.23\.0-rc1"),
        (keras, "__version__", "3.9.2", r"supports Keras 3\.12 to 3\.16, and this is 3\.9\.2"),
        (sys, "platform", "darwin", "on Linux only, and this is darwin"),
    ],
)
def test_an_unsupported_set_up_is_one_clear_error(monkeypatch, owner, name, value, message):
    model = nested_model()
    monkeypatch.setattr(owner, name, value)
    for attempt in (layerclock.instrument, lambda model: layerclock.time_layer(model, (8, 4))):
        with pytest.raises(LayerclockError, match=message):
            attempt(model)


def test_a_newer_keras_is_timed_with_a_note(monkeypatch):
    model = layerclock.instrument(nested_model())
    fit(model)
    monkeypatch.setattr(keras, "__version__", "3.17.0")
    assert "Keras 3.17.0 is newer than 3.16" in layerclock.report(model).notes[0]


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
def test_an_exception_in_an_eager_layer_keeps_the_finished_steps(error):
    countdown = [3]

    def fail_once(x):
        countdown[0] -= tf.executing_eagerly()
        if countdown[0] == 0:
            raise error
        return x

    model = keras.Sequential(
        [keras.Input((4,)), keras.layers.Dense(1), keras.layers.Lambda(fail_once)]
    )
    model.compile("sgd", "mse", run_eagerly=True)
    with pytest.raises(error):
        fit(layerclock.instrument(model))
    assert steps(layerclock.report(model)) == 2
    fit(model)
    profile = layerclock.report(model)
    assert (steps(profile), profile.layers[0].calls) == (6, 1)
    assert len(profile.lifecycle.get_stats("fit")[2]) == 2
    assert len(profile.lifecycle.get_stats("train_batch")[2]) == 6


@pytest.mark.parametrize("steps_per_execution", [1, 4])
@pytest.mark.parametrize("bad_step", [0, 2])
def test_an_error_in_a_graph_is_raised_once_and_names_the_users_code(steps_per_execution, bad_step):
    def check_the_batch(x):
        return tf.debugging.check_numerics(x, "bad batch")

    def run(prepare):
        stack = [keras.layers.Dense(1), keras.layers.Lambda(check_the_batch)]
        model = prepare(keras.Sequential([keras.Input((4,)), *stack]))
        model.compile("sgd", "mse", jit_compile=False, steps_per_execution=steps_per_execution)
        x = X.copy()
        x[2 * bad_step] = np.nan
        with pytest.raises(tf.errors.InvalidArgumentError, match="bad batch") as caught:
            model.fit(x, Y, batch_size=2, shuffle=False, verbose=0)
        fit(model)
        return model.get_weights(), "in check_the_batch" in str(caught.value)

    (model,) = same_as_twin(run)
    assert steps(layerclock.report(model)) == bad_step + 4


def train(execution):
    def run(prepare):
        model = prepare(nested_model(execution))
        fit(model)
        return model.get_weights()

    return run


def test_a_fault_in_inserting_markers_costs_only_the_layers_times(monkeypatch, complaints):
    monkeypatch.setattr(function_calls, "insert_markers", lambda *_: 1 / 0)
    (model,) = same_as_twin(train("graph"))
    assert "runs without markers" in complaints.pop()
    with pytest.raises(LayerclockError, match=r"runs without markers.*ZeroDivisionError"):
        layerclock.report(model)


@pytest.fixture
def markers_do_not_compile(monkeypatch):
    monkeypatch.setattr(compiler_hook, "is_available", lambda: False)
    open_segment = edges.Edges.open

    def open_with_an_op_that_xla_lacks(self, segment, token):
        (text,) = self._flow.add("AsString", [token], T=token.dtype).outputs
        (token,) = self._flow.add("StringToNumber", [text], out_type=token.dtype).outputs
        return open_segment(self, segment, token)

    monkeypatch.setattr(edges.Edges, "open", open_with_an_op_that_xla_lacks)


def test_a_marked_copy_that_does_not_compile_gives_way_to_the_original(
    markers_do_not_compile, complaints
):
    def run(prepare):
        model = prepare(nested_model("xla"))
        return [[model.train_on_batch(X, Y) for _ in range(3)], model.get_weights()]

    same_as_twin(run)
    assert "runs without markers" in complaints.pop()


def test_no_batch_is_lost_if_xla_refuses_a_step_whose_batch_a_graph_fetches(
    markers_do_not_compile, complaints
):
    def run(prepare):
        model = prepare(nested_model("xla", steps_per_execution=2))
        return fit(model).history, model.get_weights()

    same_as_twin(run)
    assert "Training is not affected" in complaints.pop()


def test_a_batch_that_is_lost_all_the_same_is_owned_up_to(
    markers_do_not_compile, monkeypatch, complaints
):
    monkeypatch.setattr(preflight, "check", lambda *_: None)
    model = layerclock.instrument(nested_model("xla", steps_per_execution=2))
    batches = tf.data.Dataset.from_tensors((X, Y)).repeat()
    model.fit(batches, steps_per_epoch=4, verbose=0, shuffle=False)
    assert int(model.optimizer.iterations) == 4
    message = complaints.pop()
    assert "is skipped" in message and "not affected" not in message


def test_a_model_that_xla_refuses_gets_its_own_error():
    text = keras.layers.Lambda(lambda x: tf.strings.to_number(tf.strings.as_string(x)))
    model = keras.Sequential([keras.Input((4,)), text, keras.layers.Dense(1)])
    model.compile("sgd", "mse", **COMPILE["xla"])
    with pytest.raises(tf.errors.InvalidArgumentError, match="AsString") as caught:
        layerclock.instrument(model).train_on_batch(X, Y)
    assert "_layerclock_" not in str(caught.value)


def test_a_fault_in_bookkeeping_stops_timing_until_instrumented_again(monkeypatch, complaints):
    with monkeypatch.context() as broken:
        broken.setattr(tracker, "stamps_for_move", lambda *_: 1 / 0)
        (model,) = same_as_twin(train("eager"), exact=True)
    assert "Timing stopped after an internal error" in complaints.pop()
    fit(layerclock.instrument(model))
    assert steps(layerclock.report(model)) == 4


def test_lost_records_are_counted_and_their_step_left_out():
    floods = [False, False, True, False]

    def flood(x):
        if tf.executing_eagerly() and floods.pop(0):
            _core.write([0, 0, 0] * _core.CAPACITY, 0)
        return x

    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1), keras.layers.Lambda(flood)])
    model.compile("sgd", "mse", run_eagerly=True)
    layerclock.instrument(model)
    for _ in range(4):
        model.train_on_batch(X, Y)
        profile = layerclock.report(model)
    assert steps(profile) == 3
    assert profile.dropped > 0
    assert "Records were lost" in str(profile)


def test_a_step_does_not_wait_for_another_threads_report(monkeypatch):
    monkeypatch.setattr(collector, "is_due", lambda: True)
    model = layerclock.instrument(nested_model("eager"))
    training = threading.Thread(target=model, args=[X])
    with collector.lock:  # as a report holds it while it copies the history
        training.start()
        training.join(timeout=60)
        assert not training.is_alive()
    assert layerclock.report(model)["head"].forward.count == 1


@pytest.mark.filterwarnings(
    "ignore::pytest.PytestUnraisableExceptionWarning"
)  # as a generator ends
@pytest.mark.parametrize("steps_per_execution", [1, 2])
def test_after_ctrl_c_at_any_moment_of_a_compiled_step_the_next_is_timed(steps_per_execution):
    model = layerclock.instrument(nested_model(steps_per_execution=steps_per_execution))
    fit(model)
    step = partial(model.train_function, iter(tf.data.Dataset.from_tensors((X, Y)).repeat()))
    step()
    for moment in range(1, interrupted_at(0, step) + 1):
        interrupted_at(moment, step)
        layerclock.reset(model)
        step()
        profile = layerclock.report(model)
        assert (profile.step.count, profile["head"].calls) == (steps_per_execution, 1), moment
        assert profile.notes == ()
