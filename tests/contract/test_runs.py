"""The run as a whole, and the file that follows it."""

import gc
import time

import pytest
from drivers import Dense, net
from observing import nested, trained

import layerclock
from layerclock._frameworks import autosave
from layerclock._runtime.chores import chores


@pytest.mark.parametrize("every", [1, 4])
@pytest.mark.parametrize("around", [None, layerclock.step])
def test_every_step_is_counted_and_the_run_lies_within_the_loop(driver, every, around):
    model = layerclock.instrument(driver.build(nested()), every=every)
    start = time.monotonic()
    driver.train(model, 14, around=around)
    seconds = time.monotonic() - start
    profile = layerclock.report(model)
    assert (profile._run.steps, profile._run.batch_size) == (14, 8)
    assert profile.step.total < profile._run.seconds < seconds


def test_inference_between_training_steps_is_validation(eager):
    model = trained(eager, nested())
    assert layerclock.report(model)._run.spent("validation").seconds == 0
    eager.predict(model)
    eager.train(model, 2)
    validation = layerclock.report(model)._run.spent("validation").seconds
    assert validation >= layerclock.report(model, "predict").step.total > 0


def test_a_garbage_collection_in_a_layer_is_its_own_part(eager):
    class Cycle:
        def __del__(self):
            time.sleep(0.001)  # a very short collection stays in its layer

    def collect(x):
        cycle = Cycle()
        cycle.itself = cycle
        del cycle
        gc.collect(1)
        return x

    model = trained(eager, net(a=Dense(collect)))
    assert layerclock.report(model)._run.spent("gc").seconds > 0
    callbacks = len(gc.callbacks)
    layerclock.remove(model)
    assert len(gc.callbacks) == callbacks - 1


def make_a_write_due():
    (saver,) = autosave._open
    saver._chore.due = chores.due = 0


def test_save_to_follows_the_run_and_ends_whole(driver, tmp_path):
    model = layerclock.instrument(driver.build(nested()), save_to=(path := tmp_path / "p.json"))
    step = driver.step_function(model, around=layerclock.step)
    for _ in range(3):
        make_a_write_due()
        step()
    still_running = driver.steps_are_programs  # a write does not wait for the last step
    assert layerclock.load(path).step.count in (2, 2 - still_running)
    step()
    layerclock.remove(model)
    assert layerclock.load(path).step.count == 3
    assert (list(tmp_path.iterdir()), autosave._open) == ([path], [])


def test_a_failed_write_is_told_once_and_training_goes_on(eager, tmp_path, complaints):
    (folder := tmp_path / "gone").mkdir()
    model = layerclock.instrument(eager.build(nested()), save_to=folder / "p.json")
    folder.rmdir()
    for _ in range(3):
        make_a_write_due()
        eager.train(model, 1, around=layerclock.step)
    assert "training goes on, but saving failed" in complaints.pop()
    folder.mkdir()
    eager.train(model, 1, around=layerclock.step)
    layerclock.remove(model)
    assert layerclock.load(folder / "p.json").step.count == 3


def test_a_bad_path_is_refused_before_anything_is_instrumented(eager, tmp_path):
    model = eager.build(nested())
    with pytest.raises(layerclock.LayerclockError, match="there is no folder"):
        layerclock.instrument(model, save_to=tmp_path / "none/p.json")
    with pytest.raises(TypeError, match="save_to takes a path"):
        layerclock.instrument(model, save_to=True)
    with pytest.raises(layerclock.LayerclockError, match="not instrumented"):
        layerclock.report(model)
