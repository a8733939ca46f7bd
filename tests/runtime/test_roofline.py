"""The roofline is measured once and kept, on a made-up clock."""

import codecs
from types import SimpleNamespace

import pytest

from layerclock._runtime import roofline
from layerclock._runtime.roofline import Trial, roofline_of


class Abacus:
    """100 GFLOP/s in float32, 10 GB/s, and 10 µs a launch."""

    device, setup = "Abacus", "one thread"

    def __init__(self):
        self.now, self.others = 0.0, 0.0

    def trial(self, amount, rate):
        def run():
            self.now += amount / rate

        return Trial(amount, run)

    def products(self, dtype, side):
        if dtype == "float32":
            yield self.trial(2 * side**3, 1e11 if side > 256 else 1e10)

    def stream(self, working_set):
        return self.trial(working_set, 1e10)

    def launches(self, execution):
        return self.trial(100, 1e5)


@pytest.fixture
def probe(monkeypatch, tmp_path):
    probe = Abacus()
    monitor = SimpleNamespace(read=lambda: None, readings=[probe])
    monkeypatch.setenv("LAYERCLOCK_CACHE", str(tmp_path))
    monkeypatch.setattr(roofline, "time", SimpleNamespace(perf_counter=lambda: probe.now))
    monkeypatch.setattr(roofline, "Monitor", lambda: monitor)
    monkeypatch.setattr(roofline, "_known", {})
    return probe


def in_a_new_process(probe, dtypes=("float32",), may_measure=False):
    roofline._known.clear()
    return roofline_of(probe, dtypes, "eager", may_measure)


def test_it_is_the_best_that_the_kernels_reach(probe):
    found = in_a_new_process(probe, ["int4", "float32"], may_measure=True)
    assert [(each.dtype, each.flops) for each in found.peaks] == [("float32", 10**11)]
    assert (found.bandwidth(1), found.launch) == (10**10, pytest.approx(1e-5))


def test_a_slow_moment_does_not_lower_the_peak(probe):
    probe.products = lambda _, side: [probe.trial(2 * side**3, 1e11 if probe.now > 0.3 else 5e10)]
    assert in_a_new_process(probe, may_measure=True).peaks[0].flops == 10**11


def test_it_is_kept_for_each_setup_and_data_type(probe):
    assert in_a_new_process(probe) is None
    assert in_a_new_process(probe, may_measure=True) == in_a_new_process(probe)
    assert in_a_new_process(probe, ["float32", "bfloat16"]) is None
    probe.setup = "two threads"
    assert in_a_new_process(probe) is None


def test_a_busy_machines_is_not_kept(probe):
    probe.others = 1
    assert in_a_new_process(probe, may_measure=True).was_busy
    assert in_a_new_process(probe, may_measure=True) == roofline_of(
        probe, ["float32"], "eager", False
    )
    assert in_a_new_process(probe) is None


@pytest.mark.parametrize(
    ("edit", "is_read"),
    [
        (lambda text: codecs.BOM_UTF8 + text.replace(b"\n", b"\r\n"), True),
        (lambda text: text[:40], False),
        (lambda text: b"[]", False),
        (lambda text: text.replace(b'float32": ', b'float32": -'), False),
    ],
)
def test_a_damaged_file_is_measured_again(probe, tmp_path, edit, is_read):
    measured = in_a_new_process(probe, may_measure=True)
    [path] = tmp_path.iterdir()
    path.write_bytes(edit(path.read_bytes()))
    assert in_a_new_process(probe) == (measured if is_read else None)
    assert in_a_new_process(probe, may_measure=True).peaks == measured.peaks
