"""What Keras does only on JAX. The rest is in `keras_backends/`."""

import contextlib

import jax
import keras
import numpy as np
import pytest
from keras_models import STACK_PATHS, X, Y, fit, paths, phases, stack, steps, values

import layerclock
from layerclock._frameworks.keras import lifecycle_hooks


def test_without_jit_the_report_says_what_to_do():
    layerclock.instrument(model := stack(run_eagerly=True)).train_on_batch(X, Y)
    with pytest.raises(
        layerclock.LayerclockError, match="jit_compile=True and without run_eagerly"
    ):
        layerclock.report(model)


def test_a_stateless_loop_of_the_users_own():
    (model := layerclock.instrument(stack())).optimizer.build(model.trainable_variables)

    def loss(weights, others):
        outputs, others = model.stateless_call(weights, others, X, training=True)
        return keras.losses.MeanSquaredError()(Y, outputs), others

    @jax.jit
    def step(weights, others, moments):
        gradients, others = jax.grad(loss, has_aux=True)(weights, others)
        weights, moments = model.optimizer.stateless_apply(moments, gradients, weights)
        return weights, others, moments

    groups = model.trainable_variables, model.non_trainable_variables, model.optimizer.variables
    state = [[each.value for each in group] for group in groups]
    for _ in range(3):
        state = step(*state)
    profile = layerclock.report(model)
    assert (paths(profile), steps(profile), profile.batch_shape) == (STACK_PATHS, 3, (16, 4))
    assert phases(profile) == {"forward", "loss", "backward", "optimizer"}


def test_a_train_step_of_the_users_own_is_a_step():
    class Own(keras.Sequential):
        def train_step(self, state, data):
            with layerclock.region("scale"):
                data = data[0] * 2, data[1]
            return super().train_step(state, data)

    (model := Own([keras.layers.Dense(1, name="only")])).compile("sgd", "mse")
    fit(layerclock.instrument(model))
    assert (paths(profile := layerclock.report(model)), steps(profile)) == (["scale", "only"], 4)


def test_data_parallel_has_replicas_and_the_same_results():
    with keras.distribution.DataParallel(auto_shard_dataset=False).scope():
        fit(twin := stack(), 2)
        fit(model := layerclock.instrument(stack()), 2)
    np.testing.assert_equal(values(model), values(twin))
    replicas = layerclock.report(model).replicas
    assert [(paths(each), "reduce" in phases(each)) for each in replicas] == [
        (STACK_PATHS, True)
    ] * 2


def test_waiting_for_the_logs_is_not_the_time_of_a_callback(monkeypatch):
    now, convert = [0.0], keras.src.utils.python_utils.pythonify_logs

    def slowly(logs):
        now[0] += 100
        return convert(logs)

    def take_a_second(batch, logs):
        now[0] += 1

    monkeypatch.setattr(keras.src.utils.python_utils, "pythonify_logs", slowly)
    monkeypatch.setattr(lifecycle_hooks, "perf_counter", lambda: now[0])
    callback = keras.callbacks.LambdaCallback(on_train_batch_end=take_a_second)
    fit(model := layerclock.instrument(stack()), callbacks=[callback])
    profile = layerclock.report(model)
    layerclock.remove(model)
    assert profile.callbacks.max == 1


def test_timing_goes_on_after_a_step_has_run_out_of_memory():
    def sort_many(x):
        size = 2**47 if x.shape[0] == 8 else 2**20
        many = x[0, 0] + jax.lax.iota("float32", size).reshape(-1, 2**20)
        return x + jax.lax.stop_gradient(many).sort()[0, 5]

    layers = [keras.layers.Dense(4), keras.layers.Lambda(sort_many, output_shape=(4,))]
    model, x = keras.Sequential([keras.Input((4,)), *layers]), np.ones((8, 4), "float32")
    weights = layerclock.instrument(model).get_weights()
    for batch_size in (8, 4):
        model.set_weights(weights)
        model.compile("sgd", "mse")
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            model.fit(x, x, batch_size, verbose=0)
    assert layerclock.report(model).batch_shape == (4, 4)
