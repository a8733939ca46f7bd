"""`every`: which steps are timed, what the others run, and the measured overhead."""

from unittest import mock

import keras
import pytest
import tensorflow as tf
from support import (
    COMPILE,
    NESTED_PATHS,
    X,
    Y,
    as_step,
    assert_timed,
    fit,
    nested_model,
    same_as_twin,
)
from tensorflow.python.eager import context

import layerclock
from layerclock import _core
from layerclock._model.records import Signal


@pytest.mark.parametrize("every", [0, -1, 2.0, None, True])
def test_a_bad_every_is_refused(every):
    with pytest.raises((TypeError, ValueError), match=r"every must be.*Pass 1 to time every step"):
        layerclock.instrument(nested_model(), every=every)


def test_fit_times_one_step_in_n_and_trains_the_same(execution):
    def run(prepare):
        model = prepare(nested_model(execution), every=5)
        fit(model, epochs=4, validation_data=(X, Y))
        return model.get_weights()

    (model,) = same_as_twin(run, exact=execution == "eager")
    profile = layerclock.report(model)
    assert (profile.warmup, profile.step.count, profile.dropped) == (1, 3, 0)
    assert_timed(profile, *NESTED_PATHS)
    assert profile.overhead > 0
    assert "3 steps timed (1 in 5)" in str(profile)
    assert len(profile.lifecycle.get_stats("train_batch")[2]) == 16
    assert layerclock.report(model, "test").step.count == 3
    with pytest.raises(layerclock.LayerclockError, match="No predict step"):
        layerclock.report(model, "predict")


def test_the_first_step_after_warm_up_is_timed(execution):
    model = layerclock.instrument(nested_model(execution), every=1000)
    model.train_on_batch(X, Y), model.train_on_batch(X, Y)
    profile = layerclock.report(model)
    assert (profile.warmup, profile.step.count, profile.overhead) == (1, 1, None)
    assert "The cost of timing is not known" in str(profile)


def functions_run(step):
    """For each function that `step` has the runtime execute, whether it is a copy for markers."""
    with mock.patch.object(
        context.Context, "call_function", autospec=True, side_effect=context.Context.call_function
    ) as spy:
        step()
    definitions = (context.context().get_function_def(call.args[1]) for call in spy.call_args_list)
    return ["layerclock" in str(each) for each in definitions]


@pytest.mark.parametrize("steps_per_execution", [1, 2])
def test_untimed_steps_run_the_untouched_function(compiled, steps_per_execution):
    model = nested_model(compiled, steps_per_execution=steps_per_execution)
    fit(layerclock.instrument(model, every=4), epochs=steps_per_execution)
    layerclock.reset(model)
    marked = functions_run(lambda: fit(model, epochs=3 * steps_per_execution))
    assert (len(marked), sum(marked), marked[0]) == (12, 3, True)
    assert layerclock.report(model).step.count == sum(marked) * steps_per_execution


class Noise(keras.Layer):
    def call(self, x):
        return x + tf.random.normal(tf.shape(x), seed=3)


def noisy_model(execution):
    model = keras.Sequential([keras.Input((4,)), Noise(), keras.layers.Dense(1, name="head")])
    model.compile("sgd", "mse", **COMPILE[execution])
    return model


@pytest.mark.parametrize("steps_per_execution", [1, 2])
def test_seeded_ops_keep_one_stream_and_their_markers_are_switched_off(steps_per_execution):
    def run(prepare):
        model = prepare(noisy_model("graph"), every=3)
        model.steps_per_execution = steps_per_execution
        history = model.fit(X[:7], Y[:7], batch_size=2, epochs=5, shuffle=False, verbose=0)
        return history.history, model.get_weights()

    (model,) = same_as_twin(run)
    profile = layerclock.report(model)
    assert 4 <= profile.step.count <= 8
    assert profile.overhead is None


def own_step(model, grouped=False, inner=None, regions=False):
    def step(x):
        with layerclock.step() if grouped else tf.name_scope("step"):
            with layerclock.region("before") if regions else tf.name_scope("before"):
                x = tf.sin(x)
            with tf.GradientTape() as tape:
                y = (inner or model)(x)
                with layerclock.region("loss") if regions else tf.name_scope("loss"):
                    loss = tf.reduce_mean(y**2)
            gradients = tape.gradient(loss, model.trainable_weights)
            for weight, gradient in zip(model.trainable_weights, gradients, strict=True):
                weight.assign_sub(0.1 * gradient)
        return loss

    return step


@pytest.mark.parametrize("grouped", [False, True])
def test_own_loop(execution, grouped):
    def run(prepare):
        model = prepare(nested_model(), every=4)
        step = as_step(own_step(model, grouped, regions=True), execution)
        for _ in range(13):
            step(X)
        return model.get_weights()

    (model,) = same_as_twin(run)
    profile = layerclock.report(model)
    assert (profile.warmup, profile.step.count, profile.dropped) == (1, 3, 0)
    assert [profile[name].calls for name in ("before", "head", "loss")] == [1, 1, 1]
    assert profile["loss"].backward.count == 3
    assert profile.overhead > 0


def test_a_region_around_a_compiled_step_joins_only_timed_steps():
    model = layerclock.instrument(nested_model(), every=4)
    step = tf.function(own_step(model))
    for _ in range(13):
        with layerclock.region("load"):
            x = tf.sin(X)
        step(x)
    profile = layerclock.report(model)
    assert (profile["load"].calls, profile["load"].forward.count, profile.step.count) == (1, 3, 3)


def test_own_loop_with_seeded_ops():
    def run(prepare):
        model = prepare(noisy_model("graph"), every=4)
        step = tf.function(own_step(model))
        for _ in range(13):
            step(X)
        return model.get_weights()

    (model,) = same_as_twin(run)
    assert layerclock.report(model).step.count == 3


@pytest.mark.parametrize("behind_function", [False, True])
def test_each_backward_pass_follows_its_own_call(behind_function):
    model = layerclock.instrument(nested_model(), every=3)
    call = tf.function(model) if behind_function else model
    for _ in range(10):
        with tf.GradientTape() as tape:
            loss = sum(tf.reduce_sum(call(X)) for _ in range(3))
        tape.gradient(loss, model.trainable_weights)
    profile = layerclock.report(model)
    assert (profile.dropped, profile["head"].calls) == (0, 1)
    assert 7 <= profile["head"].backward.count == profile.step.count <= 10
    with pytest.raises(layerclock.LayerclockError, match="No predict step"):
        layerclock.report(model, "predict")


def test_two_models_in_one_step_keep_their_own_rates(execution):
    first = layerclock.instrument(keras.Sequential([keras.Input((4,)), keras.layers.Dense(4)]))
    second = layerclock.instrument(nested_model(), every=5)
    step = as_step(own_step(second, inner=lambda x: second(first(x))), execution)
    for _ in range(21):
        step(X)
    assert layerclock.report(second).step.count == 4
    profile = layerclock.report(first)
    assert profile.step.count + profile.warmup == 21


def test_an_untimed_step_that_is_not_measured_is_only_counted():
    model = layerclock.instrument(nested_model(), every=1000)
    fit(model, epochs=4)
    position = _core.position()
    fit(model)
    assert set(_core.read(position)[0]["code"]) == {Signal.ACTIVITY}


def test_callback_and_profiling_take_every(capsys):
    timer = layerclock.Callback(every=3)
    fit(model := nested_model(), callbacks=[timer])
    with layerclock.profiling(model, every=3) as run:
        fit(model)
    assert timer.profile.step.count == run.profile.step.count == 1
    assert capsys.readouterr().out.count("(1 in 3)") == 2
