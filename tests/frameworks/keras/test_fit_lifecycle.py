"""The lifecycle of `fit`, time in callbacks, `Callback` and `profiling`."""

import logging
import types

import keras
import pytest
import tensorflow as tf
from support import NESTED_PATHS, X, Y, fit, nested_model, paths, same_as_twin, steps

import layerclock
from layerclock import _core
from layerclock._frameworks.keras import lifecycle_hooks
from layerclock._frameworks.tensorflow.session import sessions


def counts(profile):
    return {name: len(seconds) for name, _, seconds in profile.lifecycle.get_stats()}


def expected_counts(fits, epochs, batches, valid_batches):
    train = ("train_batch", "train_pred", "train_loss", "train_backward", "train_step")
    return (
        {"fit": fits, "epoch": epochs, "train": epochs, "valid": epochs if valid_batches else 0}
        | dict.fromkeys(train, batches)
        | dict.fromkeys(("valid_batch", "valid_pred", "valid_loss"), valid_batches)
    )


def test_the_tree_accumulates_over_fits_and_holds_nothing_else(execution):
    model = layerclock.instrument(nested_model(execution))
    fit(model, epochs=2, validation_data=(X[:4], Y[:4]))
    model.train_on_batch(X[:2], Y[:2])
    model.evaluate(X, Y, verbose=0)
    fit(model, validation_data=(X[:4], Y[:4]))
    profile = layerclock.report(model)
    assert counts(profile) == expected_counts(fits=2, epochs=3, batches=12, valid_batches=6)

    total = {name: sum(seconds) for name, _, seconds in profile.lifecycle.get_stats()}
    assert total["fit"] > total["epoch"] > total["train"] + total["valid"]
    parts = sum(total[f"train_{each}"] for each in ("pred", "loss", "backward", "step"))
    assert total["train"] > total["train_batch"] > parts


def test_a_callbacks_own_evaluate_is_not_validation():
    model = layerclock.instrument(nested_model())
    check = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: model.evaluate(X, Y, verbose=0))
    fit(model, callbacks=[check])
    assert counts(layerclock.report(model)) == expected_counts(1, 1, 4, 0)


@pytest.mark.parametrize("steps_per_execution", [1, 2])
def test_time_in_callbacks(monkeypatch, steps_per_execution):
    clock = types.SimpleNamespace(now=0.0)
    monkeypatch.setattr(lifecycle_hooks, "perf_counter", lambda: clock.now)

    class Slow(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            clock.now += 1

        def on_train_batch_end(self, batch, logs=None):
            clock.now += 3

        def on_epoch_end(self, epoch, logs=None):
            clock.now += 50

    model = layerclock.instrument(nested_model(steps_per_execution=steps_per_execution))
    fit(model, callbacks=[Slow()])
    profile = layerclock.report(model)
    assert profile.callbacks.min == profile.callbacks.max == 4 / steps_per_execution
    assert "and 50 s an epoch" in str(profile)
    assert profile._run.spent("callbacks").seconds > 0


def test_callback_instruments_prints_and_removes(execution, capsys):
    callbacks = []

    def run(prepare):
        model = nested_model(execution)
        fit(model, epochs=2, validation_data=(X, Y), callbacks=callbacks[:])
        callbacks.append(layerclock.Callback())
        return model.get_weights()

    same_as_twin(run)
    profile = callbacks[0].profile
    assert (profile.mode, paths(profile), steps(profile)) == ("train", NESTED_PATHS, 8)
    assert counts(profile) == expected_counts(fits=1, epochs=2, batches=8, valid_batches=8)
    assert capsys.readouterr().out == f"{profile}\n"
    assert not sessions


@pytest.mark.parametrize(
    ("window", "steps_per_execution", "timed"), [((2, 7), 1, 5), ((9, 99), 1, 3), ((3, 5), 2, 4)]
)
def test_callback_times_only_its_window(window, steps_per_execution, timed):
    callbacks = []

    def run(prepare):
        model = nested_model(steps_per_execution=steps_per_execution)
        fit(model, epochs=3, callbacks=callbacks[:])
        callbacks.append(layerclock.Callback(steps=window, depth=1))
        return model.get_weights()

    same_as_twin(run)
    profile = callbacks[0].profile
    assert (steps(profile), profile.warmup, len(profile.layers)) == (timed, 1, 3)
    assert counts(profile)["train_pred"] == timed
    assert counts(profile)["train_batch"] == timed / steps_per_execution
    assert not sessions


def test_a_window_that_is_never_reached_says_so(complaints):
    callback = layerclock.Callback(steps=(10, 20))
    fit(nested_model(), callbacks=[callback])
    assert callback.profile is None
    assert "starts after the last of 4 steps" in complaints.pop()


def test_a_bad_pattern_found_late_does_not_end_the_fit(capsys):
    model = keras.Sequential([keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    history = fit(model, epochs=2, callbacks=[layerclock.Callback(steps=(2, 6), only="typo")])
    assert len(history.epoch) == 2
    assert "matches no layer path" in capsys.readouterr().out


@pytest.mark.parametrize(("window", "error"), [(5, TypeError), ((3, 3), ValueError)])
def test_bad_window(window, error):
    with pytest.raises(error, match="steps"):
        layerclock.Callback(steps=window)


def test_callback_keeps_the_steps_of_a_fit_that_raised_and_can_be_used_again():
    def interrupt(*_):
        raise KeyboardInterrupt

    model, callback = nested_model(), layerclock.Callback()
    with pytest.raises(KeyboardInterrupt):
        fit(model, callbacks=[callback, keras.callbacks.LambdaCallback(on_epoch_end=interrupt)])
    assert steps(callback.profile) == 4
    model.evaluate(X, Y, batch_size=4, verbose=0, callbacks=[callback])
    assert (callback.profile.mode, steps(callback.profile)) == ("test", 2)
    model.predict(X, verbose=0, callbacks=[callback])
    assert (callback.profile.mode, sessions) == ("predict", {})


def test_profiling_a_block(capsys):
    model = nested_model()
    with pytest.raises(ZeroDivisionError), layerclock.profiling(model, only="head") as run:
        assert run.profile is None
        fit(model)
        _ = 1 / 0
    assert (paths(run.profile), steps(run.profile), sessions) == (["head"], 4, {})
    assert capsys.readouterr().out == f"{run.profile}\n"


def test_profiling_a_block_in_which_nothing_ran(complaints):
    with layerclock.profiling(nested_model()) as run:
        pass
    assert run.profile is None
    assert "No step of 'net' has been timed" in complaints.pop()


class Noise(keras.Layer):
    def call(self, x):
        return tf.nn.dropout(x, 0.3)


def noisy_model(**options):
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1), Noise()])
    model.compile("sgd", "mse", jit_compile=False, **options)
    return model


@pytest.mark.parametrize("steps_per_execution", [1, 2])
def test_a_window_keeps_the_stream_of_seeded_ops(steps_per_execution, complaints):
    callbacks = []

    def run(_):
        model = noisy_model(steps_per_execution=steps_per_execution)
        warned = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: early.extend(complaints))
        fit(model, epochs=4, callbacks=[*callbacks, warned])
        callbacks.append(layerclock.Callback(steps=(4, 10)))
        return model.get_weights()

    early = []
    same_as_twin(run)
    assert (steps(callbacks[0].profile), callbacks[0].profile.notes, early) == (6, (), [])
    assert "seeded tf.random ops" in complaints.pop()  # for a fit that may follow


def test_seeded_ops_that_must_restart_are_warned_of_before_the_first_step(complaints):
    model = noisy_model()
    fit(model)
    seen = []
    handler = logging.Handler()
    handler.emit = lambda _: seen.append(int(model.optimizer.iterations))
    logging.getLogger("layerclock").addHandler(handler)
    try:
        fit(model, callbacks=[layerclock.Callback(steps=(2, 4))])
    finally:
        logging.getLogger("layerclock").removeHandler(handler)
    assert seen == [4, 8]
    complaints.clear()


def test_the_steps_that_survive_an_overflow_are_in_the_lifecycle():
    def flood(x):
        _core.write([0, 0, 0] * (_core.CAPACITY // 3), 0)
        return x

    flooding = keras.layers.Lambda(
        lambda x: tf.ensure_shape(tf.numpy_function(flood, [x], x.dtype), x.shape), (4,)
    )
    model = keras.Sequential([keras.Input((4,)), flooding, keras.layers.Dense(1)])
    model.compile("sgd", "mse", jit_compile=False, steps_per_execution=8)
    fit(layerclock.instrument(model), batch_size=1)
    profile = layerclock.report(model)
    assert profile.dropped and counts(profile)["train_pred"] == steps(profile) == 2
