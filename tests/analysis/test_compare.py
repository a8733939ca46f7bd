"""Comparisons of made-up runs."""

import dataclasses
import random

import pytest
from noisy_runs import COSTS, run

import layerclock


@pytest.mark.parametrize("seed", range(20))
def test_two_runs_of_one_model_are_no_regression(seed):
    load = random.Random(seed).uniform(0.7, 1.45)
    comparison = layerclock.compare(run(seed=seed), run(seed=seed + 100, load=load))
    assert comparison.regressions() == []
    assert str(comparison).endswith("No change is beyond noise.")


@pytest.mark.parametrize("load", [0.8, 1.0, 1.3])
def test_a_slower_pass_is_found_whatever_the_load(load):
    before, after = run(), run(COSTS | {"backward b": 30}, seed=1, load=load)
    comparison = layerclock.compare(before, after)
    assert [each.name for each in comparison.layers if not each.within_noise] == ["b"]
    b = comparison["b"]
    assert (b.backward.verdict, b.forward.verdict) == ("slower", "noise")
    assert b.backward.change == after["b"].backward.median / before["b"].backward.median - 1
    assert "The largest change is in b" in str(comparison)
    assert layerclock.compare(after, before)["b"].verdict == "faster"
    assert any("Most parts take" in each for each in comparison.warnings) == (load != 1)


def test_the_verdict_names_a_phase_that_changed_more_than_any_layer():
    comparison = layerclock.compare(run(), run(COSTS | {"data": 90, "backward b": 30}))
    assert comparison["b"].verdict == "slower"
    assert "The largest change is in data" in str(comparison)


def test_the_gate_has_a_threshold():
    comparison = layerclock.compare(run(), run(COSTS | {"data": 8}))
    assert [each.name for each in comparison.regressions(0.1)] == ["step", "data"]
    assert [each.name for each in comparison.regressions(0.5)] == ["data"]


def test_a_slow_down_of_everything_counts_beyond_what_load_explains():
    assert layerclock.compare(run(), run(load=2)).step.verdict == "slower"


def test_a_layer_too_small_to_matter_or_too_unsteady_is_noise():
    assert layerclock.compare(run(), run(COSTS | {"forward tiny": 0.1}))["tiny"].within_noise
    unsteady = layerclock.compare(run(jitter=0.5), run(COSTS | {"backward a": 28}, jitter=0.5))
    assert unsteady["a"].within_noise


def test_added_and_removed_layers():
    costs = {
        what.replace(" b", " c"): 3 * each if " b" in what else each for what, each in COSTS.items()
    }
    comparison = layerclock.compare(run(), run(costs))
    assert (comparison.added, comparison.removed, comparison.step.verdict) == (
        ("c",),
        ("b",),
        "slower",
    )
    assert "Added: c\nRemoved: b" in str(comparison)
    with pytest.raises(KeyError, match="does not name one layer of both"):
        comparison["c"]


def test_default_names_that_keras_numbered_anew_are_matched():
    before, after = (
        {f"forward {a}": 1, f"forward {b}": 9}
        for a, b in (("dense", "dense_1"), ("dense_1", "dense_2"))
    )
    comparison = layerclock.compare(run(before), run(after))
    assert (comparison.added, comparison.removed, comparison.regressions()) == ((), (), [])


@pytest.mark.parametrize(
    "difference",
    [{"device": "GPU:0"}, {"mode": "test"}, {"execution": "xla"}, {"batch_shape": (16, 4)}],
)
def test_unlike_runs_get_a_warning(difference):
    (warning,) = layerclock.compare(run(), dataclasses.replace(run(), **difference)).warnings
    ((fact, value),) = difference.items()
    assert f"The {fact.replace('_', ' ')} differs" in warning
    assert f"{value} after" in warning


def test_too_few_steps_decide_nothing():
    comparison = layerclock.compare(run(), run(COSTS | {"backward a": 200}, steps=3))
    assert comparison.regressions() == []
    assert "fewer than 5 timed steps after" in comparison.warnings[0]
    assert str(comparison).endswith("Too few steps were timed to tell a change from noise.")


def test_compare_wants_profiles():
    with pytest.raises(TypeError, match=r"pass layerclock\.report"):
        layerclock.compare(run(), object())
