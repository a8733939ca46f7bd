"""The pool, the harvest and the timelines, on streams whose clocks are scripted."""

import itertools
import threading
import time

import numpy as np
import pytest
import script
from script import MILLISECOND, SECOND, Stream

from layerclock import _core
from layerclock._analysis import journal
from layerclock._analysis.collector import collector
from layerclock._analysis.snapshot import take_snapshot
from layerclock._model.records import Fault, Payer, Signal

CHANNEL = 2**30 + 2
CALIBRATION = 1  # the event that ties a stream's clock to the host's, while no time passes there


def mark(stream, thread_id=1, stamps=1):
    _core.write([CHANNEL, 0, 0] * stamps, thread_id, _core.stream_number(stream.handle))


def run(stream, *nanoseconds):
    """A marker, and one more after each stretch of work."""
    mark(stream)
    for each in nanoseconds:
        stream.spend(each)
        mark(stream)


@pytest.fixture
def harvest():
    """Returns the records that have become ready since it was last called."""
    position = _core.position()

    def harvest():
        nonlocal position
        records, position, lost = _core.harvest(position)
        assert lost == 0
        return records

    return harvest


class Model:
    """It has no layers, and its steps take a millisecond."""

    def __init__(self):
        self.journal = journal.Journal()

    def step(self, stream):
        channel, number = self.journal.channel, _core.stream_number(stream.handle)
        forward = self.journal.number(Payer("forward", in_model=True))
        _core.write([channel, Signal.RUN_BEGIN, 0, channel, forward, 0], 1, number)
        stream.spend(MILLISECOND)
        _core.write([channel, Signal.STEP_END, 0, channel, Signal.RUN_END, 0], 1, number)

    def profile(self):
        return take_snapshot([self.journal], ["CPU"], None, model="net", layers=[])


def lengths(records):
    return np.diff(records["device_time"]).tolist()


def test_a_marker_has_one_event_and_all_its_stamps_get_that_time(harvest):
    stream, recorded = Stream(), script.count("cuEventRecord")
    mark(stream, stamps=2)
    stream.spend(3 * MILLISECOND)
    mark(stream, stamps=3)
    records = harvest()
    assert lengths(records) == [0, 3 * MILLISECOND, 0, 0]
    assert not records["fault"].any()
    assert script.count("cuEventRecord") - recorded == 2 + CALIBRATION


def test_late_events_hold_the_harvest_back_and_nothing_waits(harvest):
    late, prompt = Stream(), Stream()
    waits = script.count("synchronise")
    with late.held():
        run(late, MILLISECOND)
        run(prompt, 2 * MILLISECOND)
        _core.write([CHANNEL, 0, 0], 1)
        assert len(harvest()) == 1
        assert len(harvest()) == 0
    records = harvest()
    assert records["stream"].tolist() == [
        *(_core.stream_number(each.handle) for each in (late, prompt, prompt)),
        0,
    ]
    assert lengths(records[1:3]) == [2 * MILLISECOND]
    assert script.count("synchronise") == waits


def test_a_report_waits_for_the_markers_before_it_and_no_others(monkeypatch):
    earlier, later = Stream(), Stream()
    with later.held(), earlier.held() as let_go:
        run(earlier, MILLISECOND)
        polls = []

        def sleep(_):
            polls.append(run(later, MILLISECOND))
            if len(polls) == 3:
                let_go()

        monkeypatch.setattr(time, "sleep", sleep)
        collector.collect_all()
    assert len(polls) == 3


def test_streams_of_several_contexts_from_a_thread_that_has_none(harvest):
    streams = [Stream(0), Stream(0), Stream(1)]
    contexts = []

    def work():
        for _ in range(3):
            for number, stream in enumerate(streams, 1):
                stream.spend(number * MILLISECOND)
                mark(stream)
        contexts.append(script.current_context())

    thread = threading.Thread(target=work)
    thread.start(), thread.join()
    records = harvest()
    assert contexts == [None]
    for number in range(3):
        assert lengths(records[number::3]) == [(number + 1) * MILLISECOND] * 2


def test_events_are_reused_across_the_streams_of_a_context(harvest):
    streams, made = [Stream(), Stream()], script.count("cuEventCreate")
    for turn in range(100):
        run(streams[turn % 2], *[MILLISECOND] * 9)
        harvest()
    assert script.count("cuEventCreate") - made == 10 + len(streams)  # each keeps an anchor


def test_a_day_long_run_keeps_its_resolution(harvest):
    stream = Stream()
    for _ in range(24):
        run(stream, 1500, 3600 * 1000 * MILLISECOND, 2500, 900 * MILLISECOND, 3500)
    short = [each for each in lengths(harvest()) if 0 < each < MILLISECOND]
    np.testing.assert_allclose(short, [1500, 2500, 3500] * 24, atol=100)


def placed(records):
    return records["device_time"] + records["offset"]


def test_a_stream_that_is_busy_at_its_first_marker_is_placed_right(harvest):
    stream = Stream()
    stream.spend(SECOND)
    mark(stream)
    (record,) = harvest()
    assert placed(record) - record["time"] == pytest.approx(SECOND, abs=1000)


def test_without_a_stream_to_calibrate_on_no_event_is_placed_before_it_was_queued(harvest):
    stream = Stream.of_new_context()
    script.fail("cuStreamCreate")
    stream.spend(SECOND)
    mark(stream)
    script.wait(2 * SECOND)
    mark(stream)
    _, idle = harvest()
    assert (idle["fault"], placed(idle) - idle["time"]) == (0, pytest.approx(0, abs=1000))


@pytest.mark.parametrize("speeds", [(1, 1), (1 + 3e-5, 1 - 3e-5)])
def test_two_gpus_that_are_never_idle_stay_in_step_for_an_hour(harvest, speeds):
    streams, lead = [Stream(0), Stream(1)], 100 * MILLISECOND
    with script.drifting(*speeds):
        for stream in streams:
            stream.spend(lead)
        for _ in range(3600):
            for stream in streams:
                mark(stream)
                stream.spend(SECOND)
            script.wait(SECOND)
        records = harvest()
    np.testing.assert_allclose(placed(records) - records["time"], lead, atol=5000)


def test_a_report_gives_up_on_a_stuck_stream_and_a_later_one_has_its_steps(monkeypatch):
    clock = itertools.count()
    monkeypatch.setattr(time, "monotonic", lambda: next(clock))
    model, stream = Model(), Stream()
    model.step(stream), model.step(stream)
    with stream.held():
        model.step(stream)
        for polls in (collector.stuck_seconds, 0):  # the second report knows that it is stuck
            before = next(clock)
            profile = model.profile()
            assert next(clock) - before == pytest.approx(polls, abs=3)
            assert profile.step.count == 1
            assert "A GPU has reached no marker for 10 s" in profile.notes[0]
    profile = model.profile()
    assert (profile.step.count, profile.notes) == (2, ())


def test_steps_from_before_a_reset_do_not_turn_up_when_a_stuck_stream_goes_on(monkeypatch):
    monkeypatch.setattr(collector, "stuck_seconds", 0)
    model, stream = Model(), Stream()
    model.step(stream)
    with stream.held():
        model.step(stream), model.step(stream)
        model.journal.clear()
    model.step(stream)
    profile = model.profile()
    assert (profile.step.count, profile.dropped) == (1, 0)


@pytest.mark.parametrize(
    "call",
    [
        "cuStreamGetCtx",
        "cuCtxPushCurrent",
        "cuStreamIsCapturing",
        "cuEventCreate",
        "cuEventRecord",
        "cuEventQuery",
        "cuEventElapsedTime",
    ],
)
def test_a_driver_error_spoils_one_marker(harvest, call):
    stream = Stream(1)  # not of the current context
    mark(stream)
    (first,) = harvest()
    mark(stream)  # with the one event that is free
    script.fail(call, skip=call in ("cuEventQuery", "cuEventElapsedTime"))
    run(stream, MILLISECOND)
    _, failed, next_one = harvest()
    assert (failed["fault"], next_one["fault"]) == (Fault.DRIVER_ERROR, Fault.NONE)
    assert next_one["device_time"] - first["device_time"] == MILLISECOND


def test_an_exhausted_pool_spoils_markers_until_the_next_harvest(harvest):
    stream, other_gpu = Stream(), Stream(1)
    number = _core.stream_number(stream.handle)
    for _ in range(_core.MAX_EVENTS - CALIBRATION + 2):
        _core.write([CHANNEL, 0, 0], 1, number)
    mark(other_gpu)
    assert script.count("live events") == _core.MAX_EVENTS + 1 + CALIBRATION
    assert harvest()["fault"][-4:].tolist() == [Fault.NONE, *[Fault.POOL_EXHAUSTED] * 2, Fault.NONE]
    mark(stream)
    assert harvest()["fault"].tolist() == [Fault.NONE]


def test_a_capture_gets_no_event_and_is_not_disturbed(harvest):
    captured, other = Stream(), Stream()
    with captured.captured():
        mark(captured), mark(other)
        assert harvest()["fault"].tolist() == [Fault.CAPTURING, Fault.NONE]


def test_a_marker_without_a_lane_borrows_its_streams(harvest):
    streams = [Stream(), Stream(1)]
    for thread_id, stream in enumerate(streams, 7):
        _core.assign_stream(_core.stream_number(stream.handle), thread_id, thread_id == 8)
    for stream in streams:
        mark(stream, thread_id=_core.UNKNOWN_THREAD)
    assert harvest()[["thread_id", "fault"]].tolist() == [(7, Fault.NONE), (8, Fault.SHARED_STREAM)]


def test_releasing_the_events_fails_those_outstanding(harvest):
    stream = Stream()
    with stream.held():
        run(stream, MILLISECOND)
        _core.release_events()
        assert script.count("live events") == 0
        assert harvest()["fault"].tolist() == [Fault.DRIVER_ERROR] * 2
    run(stream, MILLISECOND)
    assert lengths(harvest()) == [MILLISECOND]


def test_a_number_that_is_no_streams_is_refused():
    with pytest.raises(ValueError, match="no stream"):
        _core.write([CHANNEL, 0, 0], 1, 255)
