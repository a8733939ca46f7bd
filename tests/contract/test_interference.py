"""Ctrl-C, fork, and other libraries' patches."""

import contextlib
import functools
import gc
import os
import random
import signal
import threading

import pytest
from drivers import Dense, net
from interrupts import interrupted_at
from observing import PATHS, counts, nested, steps_in, trained

import layerclock
from layerclock import _locks, region
from layerclock._analysis.collector import collector
from layerclock._runtime.registry import Registry


@pytest.mark.filterwarnings(
    "ignore::pytest.PytestUnraisableExceptionWarning"
)  # in a generator's end
@pytest.mark.parametrize("around", [contextlib.nullcontext, layerclock.step])
def test_after_ctrl_c_at_any_moment_the_next_step_is_timed_as_usual(driver, around):
    model = layerclock.instrument(driver.build(net(a=Dense())))

    def forward(x):
        with region("load"):
            x = x + 1
        return model(x)

    step = driver.step_function(model, forward, around)
    step(), step()
    moments = range(1, interrupted_at(0, step) + 1)
    for moment in random.Random(0).sample(
        moments, min(len(moments), 1000 if driver.name == "torch" else 50)
    ):
        interrupted_at(moment, step)
        step()
        layerclock.reset(model)
        step(), step()
        assert counts(model) == {"load": (1, 2, 0), "a": (1, 2, 2)}, moment
        assert (steps_in(model), layerclock.report(model).notes) == (2, ())


def test_ctrl_c_cannot_strike_while_steps_are_added_up(eager, monkeypatch):
    model, threads = trained(eager, nested()), []
    original = collector._collect
    monkeypatch.setattr(
        collector, "_collect", lambda: (threads.append(threading.get_ident()), original())
    )
    monkeypatch.setattr(collector, "read_every", 1)
    eager.train(model)
    assert steps_in(model) == 6
    assert threads and threading.get_ident() not in threads


def test_a_model_is_freed_while_another_thread_holds_the_registry(eager):
    models = [layerclock.instrument(eager.build(nested()))]
    (registry,) = (each for each in Registry.instances if id(models[0]) in each)
    session = registry[id(models[0])]
    with registry._lock:
        thread = threading.Thread(target=lambda: (models.clear(), gc.collect()), daemon=True)
        thread.start()
        thread.join(30)
        assert (thread.is_alive(), session.stopped, len(registry)) == (False, True, 0)
    layerclock.remove(trained(eager, nested()))


@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_a_forked_child_finds_every_lock_free_and_has_its_own_recording(eager):
    model = trained(eager, nested())
    holding, forked = threading.Event(), threading.Event()

    def hold():
        with contextlib.ExitStack() as held:
            for lock in [each for each in _locks._all if each is not collector.lock]:
                held.enter_context(lock)
            holding.set()
            forked.wait()

    (thread := threading.Thread(target=hold)).start()
    holding.wait()
    if not (child := os.fork()):
        signal.alarm(30)
        try:
            if eager.name == "torch":  # TensorFlow itself does not run after a fork
                eager.predict(model)
                assert layerclock.report(model, "predict").step.count == 1
            assert steps_in(model) == 3
            layerclock.remove(model)
            os._exit(0)
        finally:
            os._exit(1)
    forked.set()
    thread.join()
    assert os.waitpid(child, 0)[1] == 0
    with pytest.raises(layerclock.LayerclockError, match="No predict step"):
        layerclock.report(model, "predict")


@pytest.mark.parametrize("is_taken_out", [False, True])
def test_another_librarys_patch_over_ours(eager, is_taken_out):
    model = eager.build(nested())
    owner = next(each for each in type(model.head).__mro__ if "__call__" in vars(each))
    original, calls = owner.__call__, []
    try:
        layerclock.instrument(model)
        ours = owner.__call__
        owner.__call__ = functools.wraps(ours)(lambda *a, **k: (calls.append(1), ours(*a, **k))[1])
        layerclock.remove(model)
        layerclock.instrument(model)
        if is_taken_out:  # it puts back what it found, which takes out our new patch too
            owner.__call__ = ours
        eager.train(model)
        assert (counts(model), bool(calls)) == (dict.fromkeys(PATHS, (1, 2, 2)), not is_taken_out)
    finally:
        layerclock.remove(model)
        owner.__call__ = original
