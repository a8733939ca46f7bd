"""Whole steps of the user's own loop, and stragglers among them, from made-up timestamps."""

import itertools
import os

import pytest
from made_up import MS, Script

import layerclock
from layerclock._model.records import Signal


class Loop(Script):
    def __init__(self):
        super().__init__(["a"])
        self.execution, self._tags = "eager", itertools.count(1)

    def phase(self, name, milliseconds, updates=False):
        self.signal(Signal.PHASE, name == "data")
        self.spend(name, milliseconds)
        if updates:
            self.signal(Signal.UPDATE)
            self.spend(name, 0)
        self.signal(Signal.PAUSE)

    def call(self, loss=None):
        self._is_first = True
        self.signal(Signal.CALL_BEGIN, tag := next(self._tags))
        self.spend("forward a", 2)
        self.signal(Signal.PAUSE)
        if loss is not None:
            loss()
            self.signal(Signal.CALL_RESUME, tag)
            self.spend("backward a", 4)
            self.signal(Signal.PAUSE)

    def train(self, accumulated=1, data=10, reduce=0, logging=5, loss=None, steps=6):
        for _ in range(steps):
            for _ in range(accumulated):
                self.phase("data", data)
                self.wait(1)
                self.call(loss or (lambda: self.wait(3)))
            if reduce:
                self.phase("reduce", reduce)
            self.phase("optimizer", 7, updates=True)
            self.wait(logging)
            self.deliver(5)
        return self


def medians(profile):
    return {name: round(each.median * 1e3, 6) for name, each in profile.phases.items() if each}


def test_the_gaps_within_a_step_are_its_own_and_the_run_adds_up():
    loop = Loop().train(2)
    for _ in range(3):
        loop.phase("data", 20)
        loop.call()
    profile = loop.train(2).profile()
    expected = {"data": 20, "other": 2, "forward": 4, "loss": 6, "backward": 8, "optimizer": 7}
    assert (medians(profile), profile.step.count) == (expected, 11)
    assert profile._run.seconds * 1e3 == pytest.approx(loop.now / MS - 5)
    assert profile._run.spent("validation").seconds == pytest.approx(0.071)
    assert medians(loop.profile("predict")) == {"data": 20, "other": 0, "forward": 2}


def test_a_pause_in_a_gap_is_in_no_phase():
    def loss():
        loop.pauses.add([(loop.now, loop.now + 50 * MS, False)])
        loop.wait(53)
        loop.collect_garbage(30)

    profile = (loop := Loop()).train(loss=loss).profile()
    assert medians(profile)["loss"] == 3
    spent = [profile._run.spent(part).seconds for part in ("layerclock", "gc", "between")]
    assert spent == pytest.approx([0.3, 0.18, 0.025])


def test_a_change_in_the_kind_of_step_is_no_regression():
    calls = Loop()
    for _ in range(12):
        calls.call(lambda: None)
    comparison = layerclock.compare(calls.profile(), Loop().train(3, steps=8).profile())
    assert (comparison.regressions(), comparison["a"].change) == ([], pytest.approx(0))
    assert "The step kind differs: call before, loop after." in comparison.warnings[-1]


@pytest.mark.parametrize(
    ("late", "where"), [({"data": 110}, "data"), ({"logging": 105}, "between steps")]
)
def test_the_straggler_is_the_rank_that_is_waited_for(late, where):
    merged = layerclock.merge([Loop().train(reduce=101).profile(), Loop().train(**late).profile()])
    assert "Straggler: worker 1" in (text := " ".join(str(merged).split()))
    assert text.endswith(f"It loses most in {where}.")


def test_the_files_of_the_latest_job_are_merged(tmp_path):
    names = ["p.json", "p.rank0of2.json", "p.rank0of3.json", "p.rank2of3.json"]
    for time, name in enumerate(names):
        Loop().train().profile().save(tmp_path / name)
        os.utime(tmp_path / name, (time, time))
    merged = layerclock.load(tmp_path / "p.json")
    assert [each._worker for each in merged.replicas] == [0, 2]
    assert merged.notes[-1].startswith("Only 2 of 3 workers have a profile")
    os.utime(tmp_path / "p.json")
    assert len(layerclock.load(tmp_path / "p.json").replicas) == 1
