"""`fit`, `evaluate`, `predict` and `Callback`, on whichever backend Keras has."""

import copy
import pickle

import keras
import numpy as np
import pytest
from keras_models import STACK_PATHS, X, Y, fit, paths, phases, stack, steps, values

import layerclock
from layerclock import _core


def counts(profile):
    return {name: len(seconds) for name, _, seconds in profile.lifecycle.get_stats()}


@pytest.fixture(scope="module")
def untouched():
    fit(model := stack(), 3, validation_data=(X, Y))
    return values(model)


def test_fit_has_its_phases_its_lifecycle_and_the_results_of_an_untouched_model(untouched):
    fit(model := layerclock.instrument(stack()), 3, validation_data=(X, Y))
    np.testing.assert_equal(values(model), untouched)
    train, test = layerclock.report(model), layerclock.report(model, "test")
    assert (steps(train), steps(test), train.dropped, train._run.batch_size) == (12, 12, 0, 4)
    assert phases(train) >= {"forward", "loss", "backward", "optimizer", "metrics"}
    assert not phases(test) & {"backward", "optimizer"}
    spans = {"fit": 1, "epoch": 3, "train": 3, "valid": 3, "train_batch": 12, "valid_batch": 12}
    assert counts(train).items() >= (spans | {"train_pred": 12, "train_step": 12}).items()
    assert (train.callbacks.count, train._run.steps) == (12, 12)
    assert train._run.spent("validation").seconds > 0


def test_every_counts_all_steps_and_changes_nothing(untouched):
    fit(model := layerclock.instrument(stack(), every=3), 3, validation_data=(X, Y))
    np.testing.assert_equal(values(model), untouched)
    profile = layerclock.report(model)
    assert (profile._run.steps, profile["head"].backward.count) == (12, profile.step.count)
    assert 3 <= profile.step.count <= 4


def test_each_method_has_its_mode_and_remove_ends_the_records():
    model = layerclock.instrument(stack())
    for _ in range(2):
        model.test_on_batch(X[:4], Y[:4])
        model.predict_on_batch(X[:4])
    model.evaluate(X, Y, 4, verbose=0)
    predicted = model.predict(X, 4, verbose=0)
    assert [steps(layerclock.report(model, mode)) for mode in ("test", "predict")] == [6, 6]
    layerclock.remove(model)
    position = _core.position()
    np.testing.assert_array_equal(model.predict(X, 4, verbose=0), predicted)
    assert _core.position() == position


def test_several_steps_in_one_call_are_timed_one_by_one():
    fit(model := layerclock.instrument(stack(steps_per_execution=2)), 2)
    profile = layerclock.report(model)
    assert (steps(profile), profile["head"].calls, counts(profile)["train_batch"]) == (8, 1, 4)


def test_a_callback_times_its_window_and_leaves_the_model(untouched, capsys):
    timer = layerclock.Callback(steps=(3, 9))
    fit(model := stack(), 3, validation_data=(X, Y), callbacks=[timer])
    np.testing.assert_equal(values(model), untouched)
    assert (steps(timer.profile), paths(timer.profile)) == (6, STACK_PATHS)
    assert capsys.readouterr().out == f"{timer.profile}\n"
    with pytest.raises(layerclock.LayerclockError, match="not instrumented"):
        layerclock.report(model)


def test_a_callback_does_not_make_keras_wait_after_each_batch():
    flags = [
        (each._async_train, each._async_test, each._async_predict)
        for each in map(keras.callbacks.CallbackList, ([], [layerclock.Callback(steps=(1, 2))]))
    ]
    assert flags[0] == flags[1]


def test_a_callback_writes_each_epoch_for_tensorboard(tmp_path):
    loader = pytest.importorskip("tensorboard.backend.event_processing.event_file_loader")
    timer = layerclock.Callback(log_dir=tmp_path / "logs")
    fit(stack(), 2, callbacks=[timer])
    (path,) = (tmp_path / "logs").iterdir()
    events = loader.EventFileLoader(str(path)).Load()
    written = [(e.step, value.tag) for e in events for value in e.summary.value]
    assert [step for step, tag in written if tag == "layerclock_time/step"] == [0, 1]
    assert (1, "layerclock_backward/head") in written
    with pytest.raises(layerclock.LayerclockError, match="cannot be written to"):
        fit(stack(), callbacks=[layerclock.Callback(log_dir=path / "below a file")])


def test_copies_hold_nothing_of_layerclock(tmp_path):
    (model := layerclock.instrument(stack())).train_on_batch(X, Y)
    model.save(tmp_path / "m.keras")
    copies = [keras.saving.load_model(tmp_path / "m.keras"), pickle.loads(pickle.dumps(model))]
    copies += [copy.deepcopy(model), keras.models.clone_model(model)]
    copies[-1].set_weights(model.get_weights())
    expected, position = keras.ops.convert_to_numpy(model(X)), _core.position()
    for each in copies:
        np.testing.assert_array_equal(keras.ops.convert_to_numpy(each(X)), expected)
    assert _core.position() == position
