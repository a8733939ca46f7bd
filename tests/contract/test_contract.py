"""What holds in every framework. Where two differ, a test here says so."""

import contextlib
import gc
import threading
import weakref
from functools import partial

import numpy as np
import pytest
from drivers import Dense, TorchDriver, net
from observing import PATHS, Spy, both_passes, counts, nested, steps_in, trained

import layerclock
from layerclock import LayerclockError, UnknownNameError, _core, region
from layerclock._frameworks.dispatch import framework_for
from layerclock._runtime import tracker

# Nesting and sharing


def test_each_layer_has_a_row_under_its_parent(driver):
    model = trained(driver, nested())
    profile = layerclock.report(model)
    assert list(counts(model).items()) == [(path, (1, 2, 2)) for path in PATHS]
    assert (profile.mode, profile.batch_shape, profile.warmup) == ("train", (8, 4), 1)
    kind = "block" if driver.steps_are_programs else "call"
    assert (profile.notes, profile.dropped, profile.step_kind) == ((), 0, kind)
    assert profile["block.inner"] is profile["block/inner"]
    assert [(row.depth, row.params) for row in profile][:3] == [(1, 16), (1, 32), (2, 16)]
    assert {row.output_shape for row in profile} == {(8, 4)}


def test_the_parts_add_up(driver):
    profile = layerclock.report(trained(driver, nested(), around=layerclock.step))
    assert sum(t.total for t in profile.phases.values() if t) == pytest.approx(profile.step.total)
    for name in ("forward", "backward"):
        own = [getattr(profile[path], f"{name}_self") for path in PATHS[1:4]]
        whole = getattr(profile["block"], name)
        assert sum(each.total for each in own if each) == pytest.approx(whole.total)


def test_an_op_and_its_gradient_are_charged_to_the_layer_that_made_it(eager):
    spy = Spy(eager)

    def forward(x, first, block, head):
        return head(spy.tap("glue")(block(first(x))))

    model = spy.instrument(nested(spy.tap, forward))
    eager.train(model, forward=lambda x: spy.tap("loss")(model(x)))
    layers = {path.rpartition("/")[2]: both_passes(path) for path in PATHS if path != "block"}
    assert spy.payers == layers | {"glue": both_passes(""), "loss": [None, None]}


def test_a_layer_that_is_called_twice_has_one_row(driver):
    model = trained(driver, net(lambda x, a, b: a(b(a(x))), a=Dense(), b=Dense()))
    assert counts(model) == {"a": (2, 2, 2), "b": (1, 2, 2)}


def test_a_layer_of_two_parents_is_listed_under_the_first_to_call_it(driver):
    shared = Dense()
    parents = {"late": net(tied=shared), "early": net(tied=shared)}
    model = trained(driver, net(lambda x, late, early: late(early(x)), **parents))
    tied = "late/tied" if driver.name == "linen" else "early/tied"  # where Linen keeps its weights
    assert counts(model) == {"early": (1, 2, 2), tied: (2, 2, 2), "late": (1, 2, 2)}


def test_a_layer_that_the_model_does_not_hold_is_its_callers_work(eager):
    spy = Spy(eager)
    stranger = eager.build(Dense(spy.tap("stranger")))
    model = spy.instrument(net(block=net(lambda x, own: stranger(own(x)), own=Dense())))
    eager.train(model)
    assert spy.payers == {"stranger": both_passes("block")}
    assert list(counts(model)) == ["block", "block/own"]


def test_a_layer_that_did_not_run_has_no_time_and_a_note(driver):
    if driver.name == "linen":
        pytest.skip("a Linen module shows its parts only by calling them")
    model = trained(driver, net(lambda x, spare, used: used(x), spare=Dense(), used=Dense()))
    assert list(counts(model).items()) == [("used", (1, 2, 2)), ("spare", (0, 0, 0))]
    assert "called" in layerclock.report(model)["spare"].note


def test_two_models_in_one_backward_pass(driver):
    maker, critic = (layerclock.instrument(driver.build(net(only=Dense()))) for _ in range(2))
    driver.train(maker, forward=lambda x: critic(maker(x)))
    assert counts(maker) == counts(critic) == {"only": (1, 2, 2)}


def test_inference_is_a_mode_of_its_own(eager):
    model = trained(eager, nested())
    for _ in range(2):
        eager.predict(model)
    profile = layerclock.report(model, "predict")
    assert (profile.step.count, profile["head"].backward, steps_in(model)) == (1, None, 3)


# Regions and steps


def test_a_region_in_a_layer_is_its_child(driver):
    def squash(x):
        with region("squash"):
            return x * x

    model = trained(driver, net(a=Dense(squash)))
    assert counts(model) == {"a": (1, 2, 2), "a/squash": (1, 2, 2)}
    assert layerclock.report(model)["squash"].type == "region"


def test_regions_outside_the_model_join_the_nearest_call(driver):
    def forward(x):
        with region("load"):
            x = x + 1
        with region("around"):
            x = model(x)
        with region("penalty"), region("square"):
            return x * x

    model = layerclock.instrument(driver.build(net(a=Dense())))
    driver.train(model, forward=forward)
    others = dict.fromkeys(("around", "a", "penalty", "penalty/square"), (1, 2, 2))
    assert (counts(model), steps_in(model)) == ({"load": (1, 2, 0)} | others, 3)


def test_a_region_around_the_backward_pass_includes_it(eager):
    model = trained(eager, nested(), around=layerclock.step, backward=lambda: region("update"))
    profile = layerclock.report(model)
    assert profile["update"].backward.total > profile["block"].backward.total


def test_the_gradient_of_a_region_within_another_region(eager):
    """A difference: TensorFlow finds the row by name again, and PyTorch keeps the forward one."""

    def forward(x):
        x = model(x)
        with region("penalty"):
            return x * x

    model = layerclock.instrument(eager.build(net(a=Dense())))
    eager.train(model, forward=forward, around=layerclock.step, backward=lambda: region("update"))
    with_gradient = {path for path, (*_, backward) in counts(model).items() if backward}
    own = "penalty" if isinstance(eager, TorchDriver) else "update/penalty"
    assert with_gradient == {"a", "update", own}


@pytest.mark.parametrize(("name", "error"), [("", ValueError), ("a/b", ValueError), (3, TypeError)])
def test_a_bad_name_for_a_region(name, error):
    with pytest.raises(error, match="name"):
        region(name)


@pytest.mark.parametrize(
    ("around", "steps", "calls"), [(contextlib.nullcontext, 6, 1), (layerclock.step, 3, 2)]
)
def test_a_step_is_a_call_unless_a_block_says_otherwise(driver, around, steps, calls):
    """A difference: in JAX, a step is a run of a compiled program."""
    steps, calls = (3, 2) if driver.steps_are_programs else (steps, calls)
    model = layerclock.instrument(driver.build(nested()))
    driver.train(model, forward=lambda x: model(x) + model(-x), around=around)
    assert (steps_in(model), set(counts(model).values())) == (steps, {(calls, *[steps - 1] * 2)})


def test_a_step_counts_only_for_the_models_that_it_calls(driver):
    idle = layerclock.instrument(driver.build(nested()))
    assert steps_in(trained(driver, nested(), around=layerclock.step)) == 3
    with pytest.raises(LayerclockError, match="No step"):
        layerclock.report(idle)


def test_mark(eager, complaints):
    """A difference: only TensorFlow has stages. PyTorch says what to use instead."""
    model = trained(eager, net(a=Dense(lambda x: layerclock.mark(x, "squash"))))
    if isinstance(eager, TorchDriver):
        assert "with layerclock.region('squash')" in complaints.pop()
    assert ("squash" in layerclock.report(model)) is not isinstance(eager, TorchDriver)


# every, depth and only


@pytest.mark.parametrize("around", [contextlib.nullcontext, layerclock.step])
def test_every(driver, around):
    model = trained(driver, nested(), 21, {"every": 5}, around=around)
    profile = layerclock.report(model)
    assert (set(counts(model).values()), profile.dropped) == ({(1, 4, 4)}, 0)
    assert profile.overhead > 0


@pytest.mark.parametrize(
    ("settings", "paths"),
    [
        ({"depth": 1}, ["first", "block", "head"]),
        ({"only": "block/*"}, ["block/inner", "block/last"]),
        ({"only": "block.*"}, ["block/inner", "block/last"]),
        ({"only": ["head", "bl*"], "depth": 1}, ["block", "head"]),
    ],
)
def test_depth_and_only_choose_the_rows(driver, settings, paths):
    assert counts(trained(driver, nested(), 3, settings)) == dict.fromkeys(paths, (1, 2, 2))


def test_a_layer_without_a_row_is_charged_to_the_nearest_above_it(eager):
    spy = Spy(eager)
    eager.train(spy.instrument(nested(spy.tap), only="block"))
    assert (spy.payers["inner"], spy.payers["head"]) == (both_passes("block"), both_passes(""))


def test_a_pattern_that_matches_nothing_is_refused_and_loses_nothing(eager):
    model = trained(eager, nested())
    with pytest.raises(UnknownNameError, match="nearest are 'block/inner'"):
        layerclock.instrument(model, only="block/iner")
    assert steps_in(model) == 3


# Exceptions, faults and threads


@pytest.mark.parametrize("around", [contextlib.nullcontext, layerclock.step])
@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
@pytest.mark.parametrize("failing", ["forward", "backward"])
def test_an_exception_leaves_its_step_out(eager, failing, error, around):
    errors = []

    def fail():
        if errors:
            raise errors.pop()

    hooks = {"forward": int, "backward": int, failing: fail}
    model = trained(eager, nested(lambda _: partial(eager.watched, **hooks)), around=around)
    errors.append(error)
    with pytest.raises(error):
        eager.train(model, around=around)
    eager.train(model, 1, around=around)
    assert (steps_in(model), set(counts(model).values())) == (4, {(1, 3, 3)})


@pytest.mark.parametrize(("owner", "name"), [(tracker, "stamps_for_move"), (_core, "write")])
def test_a_fault_in_layerclock_stops_timing_and_not_training(
    eager, monkeypatch, complaints, owner, name
):
    model, twin = trained(eager, nested()), eager.build(nested())
    with monkeypatch.context() as broken:
        broken.setattr(owner, name, lambda *_: 1 / 0)
        eager.train(model)
    assert "Timing stopped after an internal error" in complaints.pop()
    assert steps_in(model) == 3
    eager.train(layerclock.instrument(model), 2)
    eager.train(twin, 8)
    assert steps_in(model) == 2
    np.testing.assert_array_equal(eager.weights(model), eager.weights(twin))


def test_threads_keep_their_steps_apart(driver):
    model = layerclock.instrument(driver.build(nested()))
    if isinstance(driver, TorchDriver):
        model.zero_grad = lambda: None  # one thread would drop the gradients that another reads
    step = driver.step_function(model)
    step()
    threads = [threading.Thread(target=lambda: [step() for _ in range(10)]) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (set(counts(model).values()), layerclock.report(model).dropped) == ({(1, 30, 30)}, 0)


# reset, remove and an untouched twin


def test_reset_forgets_and_an_earlier_profile_stays(driver):
    model = layerclock.instrument(driver.build(nested()))
    step = driver.step_function(model)
    step(), step()
    earlier = layerclock.report(model)
    layerclock.reset(model)
    with pytest.raises(LayerclockError, match="No step"):
        layerclock.report(model)
    step(), step(), step()
    assert (earlier.step.count, set(counts(model).values())) == (1, {(1, 3, 3)})


def test_remove_stops_all_records_and_restores_the_classes(driver):
    model = driver.build(nested())
    call = type(model).__call__
    step = driver.step_function(layerclock.instrument(model))
    step()
    layerclock.remove(model)
    position = _core.position()
    step()
    assert (_core.position(), type(model).__call__) == (position, call)
    with pytest.raises(LayerclockError, match="not instrumented"):
        layerclock.report(model)
    layerclock.remove(model)
    driver.train(layerclock.instrument(model), 2)
    assert steps_in(model) == 2


def test_a_dropped_model_is_freed(eager):
    model = trained(eager, nested())
    sessions, reference = framework_for(model).sessions, weakref.ref(model)
    del model
    gc.collect()
    assert (reference(), len(sessions)) == (None, 0)


@pytest.mark.parametrize("settings", [{}, {"every": 2}, {"depth": 1}])
def test_it_trains_as_an_untouched_twin_does(driver, settings):
    twin = driver.build(nested())
    step = driver.step_function(twin)
    expected = [step() for _ in range(4)]
    model = layerclock.instrument(driver.build(nested()), **settings)
    step = driver.step_function(model, around=layerclock.step)
    assert [step() for _ in range(4)] == expected
    np.testing.assert_array_equal(driver.weights(model), driver.weights(twin))
    assert layerclock.report(model)["head"].backward.count
