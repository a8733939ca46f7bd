"""Where the wall time of made-up runs goes, and what the report makes of it."""

import random

import pytest
from made_up import MS, Script

from layerclock._model.records import Signal, run_tag

STEP = {"data": 1, "forward a": 2, "backward a": 4}


def parts(profile):
    return {each.part: round(each.seconds * 1e3, 6) for each in profile._run.parts}


def words(profile):
    return " ".join(str(profile).split())


def fit(script, validation=20, callback=1, epochs=3):
    with script.doing("train"):
        script.step({"forward a": 50, "backward a": 50}, warm_up=True)
        for _ in range(epochs):
            for _ in range(10):
                script.wait(0.5)
                script.step(STEP)
                with script.doing("callbacks"):
                    script.wait(callback)
            with script.doing("test"):
                script.step({"forward a": validation}, "test")
    return script


def test_a_fit_adds_up():
    profile = fit(Script()).profile()
    expected = {"steady": 210, "compiling": 100, "validation": 60, "callbacks": 30, "between": 15}
    assert parts(profile) == expected
    assert "Run 415 ms, 598 samples/s: steady steps 51%, compiling 24%" in words(profile)


def test_a_trainers_fetch_joins_its_run_unless_that_is_not_timed():
    def fetch(ending=Signal.PAUSE):
        script.signal(Signal.FETCH, run_tag("train"))
        script.spend("data", 3)
        script.signal(ending)
        with script.doing("callbacks"):
            script.wait(1)

    script = Script()
    with script.doing("train"):
        for is_first in (True, False, False):
            fetch()
            script.step({"forward a": 2, "backward a": 4}, warm_up=is_first)
        fetch()
        script.signal(Signal.SKIP_BEGIN)
        with script.doing("untimed", 1):
            script.wait(6)
        fetch(Signal.ABORT)  # the data has run out
    profile = script.profile()
    assert (profile.step.median, profile.phases.data.median) == pytest.approx((0.009, 0.003))
    assert (profile._run.steps, profile.notes) == (4, ())
    expected = {"steady": 18, "compiling": 9, "untimed": 9, "callbacks": 5, "between": 3}
    assert {part: ms for part, ms in parts(profile).items() if ms} == expected


def test_the_time_between_two_fits_is_no_part_of_the_run():
    script = fit(Script())
    script.wait(60_000)
    assert fit(script).profile()._run.seconds == pytest.approx(0.83)


def test_inference_in_a_loop_of_ones_own_is_validation_once_it_trains():
    script = Script().step({"forward a": 70}, "predict")
    for _ in range(3):
        for _ in range(5):
            script.step(STEP).wait(2)
        script.step({"forward a": 30}, "predict")
    assert parts(script.step(STEP).profile()) == {"steady": 112, "validation": 96, "between": 24}


def test_untimed_steps_count():
    script = Script()
    with script.doing("train"):
        for _ in range(5):
            script.step(STEP)
            for _ in range(9):
                with script.doing("untimed", 1):
                    script.wait(6)
    profile = script.profile()
    assert (parts(profile), profile._run.steps) == ({"steady": 35, "untimed": 270}, 50)


@pytest.mark.parametrize("seed", range(10))
def test_any_fit_adds_up_however_its_records_are_read(seed):
    rng, script = random.Random(seed), Script()
    with script.doing("train"):
        for _ in range(200):
            what = rng.choice(["step"] * 5 + ["callbacks", "untimed", "test", "gc", "wait"])
            length = rng.lognormvariate(1, 1.5)
            if what == "step":
                script.step(STEP | {"data": length}, warm_up=rng.random() < 0.05)
            elif what == "test":
                with script.doing("test"):
                    script.step({"forward a": length}, "test")
            elif what in ("gc", "wait"):
                (script.wait if what == "wait" else script.collect_garbage)(length)
            else:
                with script.doing(what, what == "untimed"):
                    script.wait(length)
            if rng.random() < 0.2:
                script.deliver(rng.randrange(1, 20))
    assert sum(parts(script.profile()).values()) == pytest.approx(script.now / MS)


@pytest.mark.parametrize(
    ("options", "verdict"),
    [
        ({"validation": 900}, "Slowest: validation, at 2.7 s, 88% of the run"),
        ({"callback": 50}, "Slowest: callbacks, at 1.5 s, 80% of the run"),
        (
            {"epochs": 1},
            "Slowest: the backward pass of a (Dense), at 4 ms, 57% of the step, second",
        ),
    ],
)
def test_the_verdict_goes_by_wall_time(options, verdict):
    assert verdict in words(fit(Script(), **options).profile())


def test_recompiling_is_named_with_its_remedy():
    script = Script()
    for length in range(8):
        script.shape = (8, 20 + length)
        script.step({"other": 900} | STEP, warm_up=True).step(STEP)
    assert "Slowest: tracing and compiling, 8 times" in (text := words(script.profile()))
    assert "pad batches to a few lengths" in text


def test_an_optimizer_in_every_fourth_step_has_its_share_of_the_total():
    script = Script(["a"])
    for index in range(40):
        script.step(
            {"forward a": 5, "backward a": 5} | ({"optimizer": 60} if index % 4 == 3 else {})
        )
    profile = script.profile()
    text = words(profile)
    assert "Slowest: the optimizer, at 60 ms, 60% of all steps' time" in text
    assert "with the optimizer: 10 steps of 70 ms" in text
    assert profile.stalls == ()


def test_a_prefill_is_shown_beside_decoding():
    script = Script()
    script.execution, script.shape = "eager", (1, 512)
    script.step({"forward a": 300, "forward b": 10}, "predict")
    script.shape = (1, 1)
    for _ in range(20):
        script.step({"forward a": 1, "forward b": 2}, "predict")
    profile = script.profile()
    assert (profile.step.count, profile.warmup, profile.stalls) == (21, 0, ())
    assert "batch 1×512: 1 step of 310 ms" in words(profile)
    assert "batch 1×1: 20 steps of 3 ms" in words(profile)
    counted = script.count({"forward a": (1, 1)}).profile()  # which has slowed the first step
    assert (counted.step.count, counted.warmup) == (20, 1)


def test_frozen_and_unfrozen_stages_are_two_kinds_and_no_shift():
    script, frozen = Script(), {"forward a": 2, "forward b": 1, "backward b": 2}
    for costs in (frozen, frozen | {"backward a": 9}):
        for _ in range(40):
            script.step(costs)
    profile = script.profile()
    assert "1 layer frozen: 40 steps of 5 ms" in words(profile)
    assert "0 layers frozen: 40 steps of 14 ms from step 40 on" in words(profile)
    assert profile.shifts == ()


def test_scalars_are_flat_floats_with_keys_that_trackers_take():
    script = Script(["a b", "a_b", ".."])
    scalars = script.step({"forward a b": 1, "forward a_b": 2, "forward ..": 4}).profile().scalars()
    layers = {key: value for key, value in scalars.items() if "/forward/" in key}
    assert layers == {
        "layerclock/forward/a_b": 0.001,
        "layerclock/forward/a_b_1": 0.002,
        "layerclock/forward/_": 0.004,
    }
    assert scalars["layerclock/run/samples_per_second"] == pytest.approx(8 / 0.007)
    assert {type(value) for value in scalars.values()} == {float}
