"""From records to figures, on made-up timestamps."""

import dataclasses
import itertools
import pickle
import random

import numpy as np
import pytest
from made_up import Script, profile_of
from pytest import approx

import layerclock
from layerclock._analysis import lifecycle_recorder, steps
from layerclock._analysis.statistics import MAX_SAMPLES, Statistics
from layerclock._model.records import Signal, run_tag


def milliseconds(timing):
    return [round(sample * 1000, 6) for sample in timing.samples]


def test_statistics_of_a_layer():
    script = Script().step({"forward a": 500}, warm_up=True)
    for cost in (4, 1, 3, 2, 10):
        script.step({"forward a": cost, "other": 1})
    profile = script.profile()
    timing = profile["a"].forward
    assert (timing.count, milliseconds(timing), profile.warmup) == (5, [4, 1, 3, 2, 10], 1)
    figures = (timing.total, timing.mean, timing.median, timing.p95, timing.min, timing.max)
    assert figures == approx((0.020, 0.004, 0.003, 0.0088, 0.001, 0.010))
    assert milliseconds(profile.step) == [5, 2, 4, 3, 11]
    assert (profile["a"].backward, profile["b"].forward, profile.phases["loss"]) == (None,) * 3


def test_a_layer_counts_only_the_steps_in_which_it_ran():
    script = Script()
    for costs in ({"forward a": 1}, {"forward a": 1, "forward b": 7}, {"forward a": 1}):
        script.step(costs)
    row = script.profile()["b"]
    assert (milliseconds(row.forward), row.calls) == ([7], 1)


def test_parents_include_their_children():
    profile = profile_of({"forward p": 1, "forward p/c": 2, "backward p/c": 5, "forward": 3})
    parent = profile["p"]
    assert (parent.forward.median, parent.forward_self.median) == approx((0.003, 0.001))
    assert (parent.backward.median, parent.backward_self) == (approx(0.005), None)
    assert profile.phases.forward.median == approx(0.006)


def test_events():
    profile = profile_of({"data": 1, "forward p": 1, "forward p/c": 2, "backward p/c": 5}, steps=20)
    assert sorted({event.step for event in profile.events}) == list(range(12, 20))
    events = [event for event in profile.events if event.step == 19]
    origin = events[0].start
    spans = [
        (e.phase, e.path, round((e.start - origin) * 1e3), round((e.end - origin) * 1e3))
        for e in events
    ]
    assert spans == [
        ("data", "", 0, 1),
        ("forward", "", 1, 4),
        ("forward", "p", 1, 4),
        ("forward", "p/c", 2, 4),
        ("backward", "", 4, 9),
        ("backward", "p", 4, 9),
        ("backward", "p/c", 4, 9),
    ]


def test_a_run_is_cut_into_steps_and_its_tail_goes_to_the_last():
    script = Script()
    script.signal(Signal.RUN_BEGIN, run_tag("train"))
    for cost in (1, 2, 3):
        script.spend("forward a", cost)
        script.signal(Signal.STEP_END, run_tag("train"))
        script.spend("data", 10)
    script.signal(Signal.RUN_END)
    assert milliseconds(script.profile().step) == [1, 12, 23]


def call(script, signal, tag, what, cost, thread_id=1):
    script.signal(signal, tag, thread_id)
    script.spend(what, cost, thread_id)
    script.signal(Signal.PAUSE, thread_id=thread_id)
    script.wait(100)


@pytest.mark.parametrize("tags", [(1, 2), (1, 1)], ids=["distinct calls", "one traced call"])
def test_backward_passes_find_their_calls(tags):
    script = Script()
    call(script, Signal.CALL_BEGIN, tags[0], "forward a", 1)
    call(script, Signal.CALL_BEGIN, tags[1], "forward a", 2)
    assert script.profile().mode == "predict"
    call(script, Signal.CALL_RESUME, tags[1], "backward a", 20)
    call(script, Signal.CALL_RESUME, tags[0], "backward a", 10)
    profile = script.profile()
    assert (profile.mode, milliseconds(profile.step)) == ("train", [11, 22])


def test_calls_wait_for_a_backward_pass_in_bounded_memory(monkeypatch):
    monkeypatch.setattr(steps, "MAX_WAITING_CALLS", 3)
    script = Script()
    for tag in range(10):
        call(script, Signal.CALL_BEGIN, tag, "forward a", 1)
    script.deliver()
    assert len(script.journal.cutter.waiting()) == 3
    call(script, Signal.CALL_RESUME, 0, "backward a", 1)
    profile = script.profile()
    assert (profile.mode, profile.step.count, profile.dropped) == ("predict", 10, 1)


def test_an_unfinished_step_is_never_shown():
    script = Script().step({"forward a": 1})
    script.signal(Signal.RUN_BEGIN, run_tag("train"))
    script.spend("forward a", 99)
    assert milliseconds(script.profile().step) == [1]
    script.signal(Signal.ABORT)
    assert milliseconds(script.step({"forward a": 2}).profile().step) == [1, 2]


def test_no_step_is_read_across_a_gap():
    script = Script()
    for cost in (1, 2, 3, 4):
        script.step({"forward a": cost, "forward b": cost})
    script.deliver(count=7)
    del script.records[:5]
    script.deliver(lost=5)
    profile = script.profile()
    assert (milliseconds(profile.step), profile.dropped) == ([2, 8], 5)


@pytest.mark.parametrize("seed", range(20))
def test_figures_do_not_depend_on_batches_or_on_how_threads_interleave(seed):
    rng, script, expected, threads = random.Random(seed), Script(), [], []
    for thread_id in (1, 2, 3):
        script.now = 0
        for tag in range(rng.randint(1, 8)):
            forward, backward = rng.randint(1, 9), rng.randint(1, 9)
            call(script, Signal.CALL_BEGIN, tag % 2, "forward a", forward, thread_id)
            call(script, Signal.CALL_RESUME, tag % 2, "backward b", backward, thread_id)
            expected.append((forward, backward))
        threads, script.records = [*threads, script.records], []
    turns = [records for records in threads for _ in records]
    rng.shuffle(turns)
    script.records = [thread_id.pop(0) for thread_id in turns]
    while script.records:
        script.deliver(count=rng.randint(1, 12))
    profile = script.profile()
    actual = zip(
        milliseconds(profile["a"].forward), milliseconds(profile["b"].backward), strict=True
    )
    assert sorted(actual) == sorted(expected)


def test_samples_are_bounded_and_uniform_while_the_rest_stays_exact():
    statistics, values = Statistics(), np.arange(100_000.0)
    for batch in np.array_split(values, 77):
        statistics.add(["x"], batch[:, None])
    timing = statistics.timings()["x"]
    assert (timing.count, timing.total, timing.min, timing.max) == (
        100_000,
        values.sum(),
        0,
        99_999,
    )
    assert len(set(timing.samples)) == MAX_SAMPLES
    assert (timing.median, timing.p95) == approx((50_000, 95_000), abs=4_000)


def test_looking_layers_up():
    profile = profile_of(
        dict.fromkeys(("forward " + p for p in ("p", "p/c", "p/p", "q", "q/c")), 1)
    )
    assert (profile["p"].depth, "q/c" in profile, "z" in profile) == (1, True, False)
    with pytest.raises(KeyError, match=r"Several layers are named 'c'\. Use a path: 'p/c', 'q/c'"):
        profile["c"]
    with pytest.raises(layerclock.UnknownNameError, match="The nearest are 'q/c'"):
        profile["q/cc"]
    with pytest.raises(TypeError, match=r"profile\.layers\[i\]"):
        profile[0]
    with pytest.raises(KeyError, match="not a phase"):
        profile.phases["optimiser"]


def test_a_profile_is_immutable_and_can_be_pickled():
    profile = profile_of({"forward a": 1})
    with pytest.raises(dataclasses.FrozenInstanceError):
        profile.mode = "test"
    assert str(pickle.loads(pickle.dumps(profile))) == str(profile)


def test_lifecycle(capsys):
    recorder = lifecycle_recorder.LifecycleRecorder(clock=itertools.count().__next__)
    for name in ("fit", "epoch", "train", "train_batch"):
        recorder.begin(name)
    recorder.end("train_batch")
    recorder.begin("train_batch")  # cancelled
    recorder.begin("valid")  # ends `train`
    recorder.end("fit")  # as after an exception
    recorder.add("train_pred", [0.5, 1.5])
    tree = recorder.snapshot()
    recorder.add("train_pred", [9.0])

    assert tree.get_stats("train_pred") == ("train_pred", 4, [0.5, 1.5])
    assert tree.get_stats()[:4] == [
        ("fit", 0, [10]),
        ("epoch", 1, [8]),
        ("train", 2, [4]),
        ("train_batch", 3, [1]),
    ]
    tree.print_stats()
    lines = capsys.readouterr().out.splitlines()
    assert lines[4:6] == [
        "        train_pred called 2 times, max 1.500000 s, avg 1.000000 s",
        "        train_loss has no data",
    ]
    tree.print_stats("fit")
    assert capsys.readouterr().out == f"{lines[0]}\n"
    with pytest.raises(KeyError, match="It has fit, epoch"):
        tree.get_stats("batch")


def test_lifecycle_counts_on_beyond_its_bound(monkeypatch):
    monkeypatch.setattr(lifecycle_recorder, "MAX_DURATIONS", 2)
    recorder = lifecycle_recorder.LifecycleRecorder()
    for seconds in ([1.0], [2.0, 3.0], [6.0]):
        recorder.add("fit", seconds)
    assert recorder.snapshot().get_stats("fit")[2] == [1, 2]
    assert "fit called 4 times, max 6.000000 s, avg 3.000000 s" in repr(recorder.snapshot())


def worker(data=1, b=2, reduce=1):
    return profile_of({"data": data, "forward a": 2, "backward b": b, "reduce": reduce})


@pytest.mark.parametrize(("slow", "cause"), [({"b": 12}, "b backward"), ({"data": 11}, "data")])
def test_merge_names_the_straggler(slow, cause):
    merged = layerclock.merge([worker(reduce=11), worker(**slow), worker(reduce=11)])
    assert len(merged.replicas) == 3
    assert merged.layers == merged.replicas[1].layers
    text = " ".join(str(merged).split())
    assert (
        f"Straggler: worker 1 CPU works 15 ms a step, the others 5 ms. It loses most in {cause}."
        in text
    )


def test_merge_of_level_workers_and_of_bad_input():
    assert "The 2 replicas are level" in str(layerclock.merge([worker(), worker()]))
    with pytest.raises(ValueError, match="no profiles"):
        layerclock.merge([])
    with pytest.raises(TypeError, match="list of profiles"):
        layerclock.merge(["p.json"])
    assert layerclock.merge(alone := worker()) is alone
    with pytest.raises(ValueError, match="has a layer 'b'"):
        layerclock.merge([worker(), profile_of({"forward a": 1})])
    with pytest.raises(ValueError, match="same mode"):
        layerclock.merge([worker(), profile_of({"forward a": 1}, mode="test")])


def test_the_sums_of_a_long_step_give_the_same_figures(monkeypatch):
    def figures():
        script = Script()
        for _ in range(3):
            script.signal(Signal.RUN_BEGIN, run_tag("train"))
            for number in range(20):
                script.spend("forward a", number)
                script.spend("backward b", 1)
                script.signal(Signal.BREAK)
                script.wait(500)
            script.signal(Signal.STEP_END, run_tag("train"))
            script.spend("other", 2)
            script.signal(Signal.RUN_END)
        profile = script.profile()
        return profile.step, profile.phases, profile.layers

    whole = figures()
    monkeypatch.setattr(steps, "MAX_STEP_RECORDS", 7)
    assert figures() == whole
    assert (whole[0].median, whole[2][0].calls, whole[2][0].forward.median) == (0.212, 20, 0.19)


def test_a_call_whose_end_was_never_written_is_left_out():
    script = Script()
    script.signal(Signal.CALL_BEGIN, 1)
    script.spend("forward a", 900)
    for tag in (2, 3):
        call(script, Signal.CALL_BEGIN, tag, "forward a", 1)
    profile = script.profile()
    assert (profile.step.count, profile.step.max) == (2, 0.001)
