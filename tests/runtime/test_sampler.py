"""Which steps `every` times, and the overhead that it measures, on made-up timestamps."""

import random
from collections import Counter

import numpy as np
import pytest
from made_up import Script

from layerclock._analysis.overhead import stopwatch_tag
from layerclock._model.records import Signal
from layerclock._runtime.sampler import Sampler


def timed_steps(every, steps):
    sampler = Sampler(every)
    return [step for step in range(steps) if sampler.next()[0]]


@pytest.mark.parametrize("every", [2, 3, 10, 100])
def test_one_step_in_each_block_is_timed_starting_with_the_first(every):
    state = random.getstate()
    timed = timed_steps(every, 50 * every)
    assert timed[0] == 0
    assert [step // every for step in timed] == list(range(50))
    assert random.getstate() == state


@pytest.mark.parametrize(("every", "epoch"), [(2, 2), (10, 10), (10, 5), (10, 20), (7, 3)])
def test_sampling_reaches_every_position_in_the_epoch_alike(every, epoch):
    positions = Counter(step % epoch for step in timed_steps(every, 400 * epoch * every))
    assert len(positions) == epoch
    assert 340 < min(positions.values()) <= max(positions.values()) < 460


def with_stopwatch(timed, untimed):
    script = Script(["a"], every=10)
    loop, other_mode = (script.journal.stopwatch.add_loop(mode) for mode in ("train", "test"))
    script.step({"forward a": 1})
    stopwatch = [
        (loop, True, timed),
        (loop, False, untimed),
        (other_mode, True, [9]),
        (other_mode, False, [1]),
    ]
    for number, is_timed, lengths in stopwatch:
        for milliseconds in lengths:
            script.signal(Signal.STOPWATCH_START, stopwatch_tag(number, is_timed))
            script.wait(milliseconds)
            script.signal(Signal.STOPWATCH_STOP, stopwatch_tag(number, is_timed))
    return script.profile()


@pytest.mark.parametrize(
    ("timed", "ratio", "warning"),
    [
        ([10.5] * 3, 1.05, None),
        ([13, 13, 900], 1.3, "30% slower"),
        ([8] * 3, 0.8, "20% faster"),
        ([13], 1.3, None),
    ],
)
def test_overhead_is_a_ratio_of_medians_and_the_table_warns(timed, ratio, warning):
    profile = with_stopwatch(timed, [10, 10, 500])
    table = " ".join(str(profile).split())
    np.testing.assert_allclose(profile.overhead, ratio)
    assert f"takes {ratio:.2f}× as long" in table
    assert (warning in table) if warning else ("Timed steps are" not in table)


def test_with_every_step_timed_the_table_says_how_to_measure_the_overhead():
    profile = Script(["a"]).step({"forward a": 1}).profile()
    assert profile.overhead is None
    assert "instrument with every=10" in str(profile)
