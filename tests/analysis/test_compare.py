"""Comparisons of made-up runs."""

import dataclasses
import random
from pathlib import Path

import pytest
from made_up import Script, profile_of
from noisy_runs import COSTS, QUIET, on, run, slowed

import layerclock
from layerclock._cli.main import main


def words(comparison):
    return " ".join(str(comparison).split())


def test_two_runs_of_one_model_are_seldom_a_regression():
    """By luck alone, a part here can differ by the 15% that must be caught in a steady layer."""
    loads = [random.Random(seed).uniform(0.7, 1.45) for seed in range(40)]
    pairs = [(run(seed=seed), run(seed=seed + 100, load=load)) for seed, load in enumerate(loads)]
    assert sum(bool(layerclock.compare(*pair).regressions()) for pair in pairs) <= len(pairs) / 20
    assert str(layerclock.compare(run(), run(seed=1))).endswith("No change is beyond noise.")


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
    assert any("took the processor" in each for each in comparison.warnings) == (load != 1)


def test_the_verdict_names_a_phase_that_changed_more_than_any_layer():
    comparison = layerclock.compare(run(), run(COSTS | {"data": 90, "backward b": 30}))
    assert comparison["b"].verdict == "slower"
    assert "The largest change is in data" in str(comparison)


def test_the_gate_has_a_threshold():
    comparison = layerclock.compare(run(), run(COSTS | {"data": 8}))
    assert [each.name for each in comparison.regressions(0.1)][:2] == ["step", "data"]
    assert [each.name for each in comparison.regressions(0.5)] == ["data"]


def test_a_slow_down_of_everything_counts_unless_the_machine_explains_it():
    assert layerclock.compare(run(), run(load=1.3, machine=QUIET)).step.verdict == "slower"
    assert layerclock.compare(run(), run(load=2, machine=slowed(1.3))).step.verdict == "slower"


BUSY = dataclasses.replace(QUIET, waiting=0.5, others=1.0)


@pytest.mark.parametrize("machine", [slowed(1.6), BUSY])
def test_a_worse_machine_leaves_it_undecided(machine):
    comparison = layerclock.compare(run(), run(load=1.6, machine=machine))
    assert (comparison.regressions(), comparison._may_hide(0.1)) == ([], True)
    assert "Undecided: the machine was not the same" in words(comparison)


def test_a_worse_machine_before_may_hide_a_regression():
    comparison = layerclock.compare(run(load=1.5), run(load=1.5, machine=QUIET))
    assert (comparison.regressions(), comparison._may_hide(0.1)) == ([], True)
    assert not layerclock.compare(run(load=1.5), run())._may_hide(0.1)


@pytest.mark.parametrize(
    "machine",
    [dataclasses.replace(QUIET, waiting=0.5), dataclasses.replace(slowed(2), cpu=0.02)],
    ids=["its own threads crowd each other", "it hardly computes"],
)
def test_what_is_no_excuse(machine):
    assert layerclock.compare(run(), run(load=1.4, machine=machine)).step.verdict == "slower"


def test_several_runs_leave_out_one_on_a_busy_machine():
    before = [run(seed=seed) for seed in range(3)]
    after = [run(load=2, machine=BUSY), run(seed=4), run(seed=5)]
    comparison = layerclock.compare(before, after)
    assert (comparison.regressions(), comparison._may_hide(0.1)) == ([], False)
    assert "1 of the 3 runs after" in comparison.warnings[0]
    assert "3 runs before and 2 after" in words(comparison)


def test_several_runs_show_how_far_runs_lie_apart():
    def runs(*costs):
        return [run(COSTS | {"backward a": each}, luck=0) for each in costs]

    assert layerclock.compare(runs(20), runs(28))["a"].verdict == "slower"
    assert layerclock.compare(runs(20, 20, 30), runs(28, 28, 20))["a"].within_noise
    assert layerclock.compare(runs(18, 20, 23), runs(24.5, 28, 28))["a"].within_noise
    assert layerclock.compare(runs(20, 20, 21), runs(27, 28, 28))["a"].verdict == "slower"


def test_a_busy_machine_may_take_a_time_slice_from_one_small_part():
    costs = COSTS | {"optimizer": 0.1}
    before, sliced = run(costs), costs | {"optimizer": 3.3}
    assert layerclock.compare(before, run(sliced)).phases["optimizer"].verdict == "slower"
    assert layerclock.compare(before, run(sliced, machine=BUSY)).regressions() == []


@pytest.mark.parametrize("seed", range(5))
def test_one_steady_layer_at_15_percent_more(seed):
    costs = {f"forward l{i}": 4 for i in range(5)}
    before = run(costs, seed, jitter=0.02, luck=0.01)
    after = run(costs | {"forward l2": 4.6}, seed + 9, jitter=0.02, luck=0.01)
    assert [each.name for each in layerclock.compare(before, after).regressions(0.1)] == ["l2"]


def test_a_different_batch_size_is_compared_per_sample():
    same = layerclock.compare(run(), run(load=2, machine=QUIET, batch=16))
    assert (same.regressions(), same.step.change) == ([], pytest.approx(0, abs=1e-6))
    assert "So the times are per sample." in same.warnings[0]
    assert layerclock.compare(run(), run(batch=4)).step.change == pytest.approx(1)


def fit(stall=0, callback=0, validation=50, between=0, compiling=(400,), late=0, epochs=4):
    script = Script(["a"])
    with script.doing("train"):
        for milliseconds in compiling:
            script.step({"forward a": milliseconds}, warm_up=True)
        for epoch in range(epochs):
            for index in range(10):
                cost = 10 + late * (epoch == 3)
                script.step({"data": 1 + stall * (index == 0), "forward a": cost})
                script.wait(between)
                with script.doing("callbacks"):
                    script.wait(callback)
            with script.doing("test"):
                script.step({"forward a": validation}, "test")
    return on(QUIET, script.profile())


@pytest.mark.parametrize(
    ("change", "part"),
    [
        ({"stall": 100}, "stalls"),
        ({"callback": 4}, "callbacks"),
        ({"validation": 100}, "validation"),
        ({"between": 5}, "between"),
        ({"compiling": (400,) * 4}, "compiling"),
        ({"compiling": (4000,)}, "compiling"),
        ({"late": 9}, "steady"),
    ],
)
def test_what_no_median_shows_is_compared(change, part):
    comparison = layerclock.compare(fit(), fit(**change))
    assert comparison.step.within_noise
    assert {each.name for each in comparison.regressions(0.1)} - {"run"} == {part}
    assert part in words(comparison).rpartition("Times are")[2].partition(". ")[2]
    assert layerclock.compare(fit(**change), fit()).parts[part].verdict == "faster"


def test_eager_runs_have_a_warm_up_and_compile_nothing(tmp_path, capsys):
    runs = [dataclasses.replace(x, execution="eager") for x in (fit(), fit(compiling=(4000,)))]
    comparison = layerclock.compare(*runs)
    assert comparison.parts["compiling"].verdict == "slower"
    assert "Over the whole run, warm-up: " in words(comparison)
    assert "compiling" not in words(comparison)
    paths = [str(tmp_path / name) for name in ("before.json", "after.json")]
    for each, path in zip(runs, paths, strict=True):
        each.save(path)
    assert main(["compare", *paths, "--fail-above", "10%"]) == 1
    assert capsys.readouterr().err == "layerclock: more than 10% slower: warm-up\n"


@pytest.mark.parametrize("change", [{"epochs": 1}, {"epochs": 40}, {"compiling": (900,)}])
def test_another_length_or_one_slow_compilation_is_no_change(change):
    comparison = layerclock.compare(fit(), fit(**change))
    assert all(each.within_noise for each in comparison.parts.values())


@pytest.mark.parametrize("version", [1, 2])
def test_an_older_profile_is_compared_by_its_steps(version):
    old = layerclock.load(Path(__file__).parents[1] / f"saved/version_{version}.json")
    assert "saved by an older layerclock" in " ".join(layerclock.compare(old, run()).warnings)
    before, busy, slow = (
        dataclasses.replace(each, _run=None)
        for each in (run(), run(load=1.4), run(COSTS | {"backward b": 30}, load=1.3))
    )
    assert layerclock.compare(before, busy).regressions() == []
    assert layerclock.compare(before, slow)["b"].verdict == "slower"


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
    with pytest.raises(ValueError, match="empty list"):
        layerclock.compare([], run())


def test_a_hundredfold_wait_for_data_is_never_called_noise():
    def with_data(wait):
        return profile_of({"data": wait, "forward a": 80, "other": 20})

    assert layerclock.compare(with_data(0.1), with_data(10)).phases["data"].verdict == "slower"
    assert layerclock.compare(with_data(5), with_data(11)).phases["data"].within_noise
    slight = layerclock.compare(with_data(0.005), with_data(0.5))
    assert "data 5 µs 500 µs +9900% too small to count" in words(slight)
    assert not slight.regressions()
