"""`layerclock doctor`, and that its self-test can fail."""

import keras
import pytest
import tensorflow as tf
from made_up import profile_of

from layerclock._cli.main import main
from layerclock._frameworks.keras import self_test


def test_doctor_reports_the_set_up(capsys, monkeypatch):
    """Which layer is the slowest is a matter of real times, so here that is not asked."""
    monkeypatch.setattr(self_test, "_PATHS", ["heavy"])
    assert (main(["doctor"]), main(["build"])) == (0, 0)
    printed = capsys.readouterr().out
    for fact in (tf.__version__, keras.__version__, "steady_clock", "libmarker_op"):
        assert fact in printed
    for library in ("keras", "tf_keras"):
        assert f"passed: {library}, graph mode\n" in printed
        assert f"passed: {library}, XLA\n" in printed


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({}, None),
        ({"backward narrow": 9}, "the backward time of the heavy layer went to 'narrow'"),
        ({"backward light": None}, "a layer has no backward time. "),
        ({"loss": None}, "a phase has no time"),
    ],
)
def test_the_self_test_finds_faults(change, fault):
    layers = {"light": 1, "heavy": 5, "narrow": 1}
    costs = {
        f"{each} {name}": ms for each in ("forward", "backward") for name, ms in layers.items()
    }
    costs = costs | {"loss": 1, "optimizer": 1} | change
    profile = profile_of({what: ms for what, ms in costs.items() if ms})
    assert self_test._fault_in(profile, "graph") == fault
    assert self_test._fault_in(profile, "xla") == "it ran in graph mode"
