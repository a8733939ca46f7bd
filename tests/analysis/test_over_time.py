"""Shifts and stalls in made-up runs."""

import pickle
import random
import re

import numpy as np
import pytest
from made_up import Script
from noisy_runs import WITH_SMALL_ROW, wandering

from layerclock._analysis.buckets import Buckets
from layerclock._analysis.change_points import ChangePoint
from layerclock._model.records import Signal, run_tag


@pytest.mark.parametrize("seed", range(10))
def test_a_lasting_shift_of_a_fifth_in_a_small_row_is_found(seed):
    start = random.Random(seed).randrange(100, 500)
    profile = wandering(seed, 600, {"forward small": (1.2, start, 600)})
    (shift,) = profile.shifts
    assert (shift.path, shift.phase) == ("small", "forward")
    assert abs(shift.step - start) <= 12
    assert shift.after / shift.before == pytest.approx(1.2, abs=0.08)


def test_steady_runs_have_no_shift():
    assert sum(bool(wandering(seed, 200).shifts) for seed in range(25)) == 0


def test_a_shift_that_ends_is_two_and_the_report_tells_both():
    profile = wandering(0, 600, {"data": (4, 200, 400)})
    assert [(x.path, round(x.step, -1)) for x in sorted(profile.shifts, key=lambda x: x.step)] == [
        ("data", 200),
        ("data", 400),
    ]
    assert "Slower from step" in str(profile) and "Faster from step" in str(profile)


def test_a_row_that_is_slow_only_late_is_named_with_its_mean():
    profile = wandering(0, 600, {"forward small": (100, 360, 600)})
    assert profile["small"].forward.median < 0.01
    assert re.search(r"small \(\w+\), at \d{3} ms on average", " ".join(str(profile).split()))


def test_the_levels_of_a_change_end_at_its_neighbours():
    first, second = ChangePoint(0, 80, 120), ChangePoint(0, 110, 120)
    assert first.between([first, second]) == (0, 80, 110)
    assert second.between([first, second]) == (80, 110, 120)


def test_a_shift_of_everything_blames_no_row():
    (shift,) = wandering(0, 600, dict.fromkeys(WITH_SMALL_ROW, (1.6, 300, 600))).shifts
    assert (shift.path, round(shift.step, -1)) == ("step", 300)


def test_stalls_have_their_cause_and_their_period():
    script = Script(["a", "small"])
    for step in range(100):
        script.step(WITH_SMALL_ROW | {"data": 5 + (1000 + step) * (step % 20 == 10)})
        if step % 7 == 0:
            script.deliver()
    profile = script.profile()
    assert [(x.path, x.phase, x.step) for x in profile.stalls] == [
        ("data", "data", step) for step in (90, 70, 50, 30, 10)
    ]
    assert profile.stalls[0].seconds == pytest.approx(1.09)
    assert "5.25 s in 5 stalls, one every 20 steps" in " ".join(str(profile).split())


def test_garbage_collection_is_not_charged_to_the_layer_that_it_hit():
    script = Script(["a"])
    script.execution = "eager"
    for step in range(20):
        script.signal(Signal.RUN_BEGIN, run_tag("train"))
        script.spend("forward a", 2)
        script.collect_garbage(300 * (step == 12))
        script.signal(Signal.STEP_END, run_tag("train"))
        script.signal(Signal.RUN_END)
    profile = script.profile()
    (stall,) = profile.stalls
    assert (stall.path, stall.step, stall.seconds) == ("garbage collection", 12, pytest.approx(0.3))
    assert profile["a"].forward.max == 0.002
    assert "Slowest: garbage collection, at 300 ms" in str(profile)


def test_the_history_is_bounded_and_keeps_its_means():
    history, chunk = Buckets(), 5000
    for first in range(0, 1_000_000, chunk):
        numbers = np.arange(first, first + chunk)
        history.add(numbers, np.stack([np.ones(chunk), numbers >= 800_000], axis=1))
    firsts, means = history.means()
    assert means[:, 0].tolist() == [1] * len(firsts)
    assert abs(firsts[np.argmax(means[:, 1] > 0.5)] - 800_000) < 5000
    assert len(pickle.dumps(history)) < 5000


def test_the_chart_and_the_page_show_the_run_over_time(tmp_path):
    profile = wandering(0, 600, {"forward small": (3, 400, 600)})
    profile.save(tmp_path / "p.html")
    assert f'title="small, step {profile.shifts[0].step}:' in (tmp_path / "p.html").read_text()
    profile.save(tmp_path / "p.svg")
    assert ">step<" in (tmp_path / "p.svg").read_text().lower()
