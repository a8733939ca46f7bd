"""Profiles from made-up host and device timestamps."""

import pytest
from made_up import MS, GpuScript, gpu_profile_of

from layerclock._model.records import Fault


def ms(*timings):
    return [round(timing.median * 1e3, 6) for timing in timings]


def test_a_row_has_the_device_time_and_the_time_to_launch_it():
    profile = gpu_profile_of(("forward a", 0.1, 4), ("forward b", 0.2, 1), ("backward a", 0.3, 8))
    a = profile["a"]
    assert ms(a.forward, a.forward_host, a.backward, a.backward_host) == [4, 0.1, 8, 0.3]
    assert ms(profile.step, profile.step_host) == [13, 0.6]
    assert profile["b"].backward_host is None
    assert (profile.device, profile.clock, a.clock) == ("GPU:0", "cuda_events", "cuda_events")
    table = str(profile)
    assert table.splitlines()[6].split()[:6] == ["a", "Dense", "4.00", "8.00", "12.00", "0.40"]
    assert "CUDA events" in " ".join(table.split())
    assert "to launch" not in table


def test_phases_divide_the_devices_timeline_with_its_idle_gaps():
    profile = gpu_profile_of(("data", 10, 0), ("forward a", 0.1, 4))
    # The wait for data overlaps what is left of the step before.
    assert ms(profile.phases.data, profile.phases.forward, profile.step) == [6.1, 4, 10.1]


def test_events_are_on_the_hosts_timeline():
    script = GpuScript()
    script.wait(7)
    script.gpu_step(("forward a", 0.1, 4), ("forward b", 0.1, 2))
    spans = {event.path: (event.start, event.end) for event in script.profile().events}
    assert (spans["a"], spans["b"]) == ((0.007, 0.011), (0.011, 0.013))


def test_a_step_across_two_gpus():
    profile = gpu_profile_of(
        ("forward a", 0.1, 4, 2), ("forward b", 0.1, 2, 3), ("backward a", 0.1, 3)
    )
    assert ms(profile["a"].forward, profile["b"].forward, profile["a"].backward) == [4, 2, 3]
    assert profile.device == "GPU:0+GPU:1"


def test_a_row_that_was_timed_on_the_host_says_so():
    profile = gpu_profile_of(("forward a", 2, 0, 0), ("forward b", 0.1, 1), ("other", 5, 0, 0))
    assert (profile["a"].clock, profile["a"].forward_host) == ("steady_clock", None)
    assert ms(profile["a"].forward, profile["b"].forward) == [2, 1]
    assert "timed on the CPU" in " ".join(str(profile).split())


def test_a_launch_bound_model_is_called_so():
    profile = gpu_profile_of(("forward a", 0.05, 0.01), ("forward b", 0.05, 0.01))
    assert ms(profile["a"].forward, profile["a"].forward_host) == [0.05, 0.05]
    assert "The GPU keeps up with the host" in str(profile)


def test_a_host_that_waits_for_a_full_queue_is_not():
    script = GpuScript()
    script.busy_until[2] = 50 * MS
    for _ in range(5):
        script.gpu_step(("forward a", 4, 4))
    assert "keeps up" not in str(script.profile())


@pytest.mark.parametrize(
    ("pause", "slowest"), [(10, "the forward pass of a"), (30, "callbacks, at 80.4 ms")]
)
def test_callbacks_are_not_blamed_for_waiting_for_the_gpu(pause, slowest):
    assert f"Slowest: {slowest}" in str(gpu_profile_of(("forward a", 0.1, 10), pause=pause))


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (Fault.DRIVER_ERROR, "driver reported"),
        (Fault.POOL_EXHAUSTED, "events were in use"),
        (Fault.CAPTURING, "CUDA graph"),
        (Fault.SHARED_STREAM, "another thread"),
    ],
)
def test_a_fault_costs_its_step_and_is_reported(fault, words):
    script = GpuScript()
    for script.fault in (Fault.NONE, fault, fault, Fault.NONE):
        script.gpu_step(("forward a", 0.1, 4))
    profile = script.profile()
    assert (profile.step.count, ms(profile.step), profile.dropped) == (2, [4], 4)
    (note,) = profile.notes
    assert "left out (2)" in note
    assert words in note


def test_steps_on_the_cpu_and_on_a_gpu_are_never_mixed():
    script = GpuScript()
    for stream in (0, 0, 2):
        script.stream = stream
        script.gpu_step(("forward a", 1, 4 * bool(stream), stream))
    profile = script.profile()
    assert (profile.step.count, profile.clock) == (1, "cuda_events")
    assert profile.notes == ("Steps that ran in graph mode on the CPU (2) are not included.",)
