"""Ops' times from made-up traces."""

import pytest
from made_up import ODD_NAMES, Script

import layerclock
from layerclock._analysis.op_times import OpRun, assign, assign_to_phase

MS = 1_000_000


def listed(*runs, name="a"):
    """In one step, `name` runs forward from 0 to 10 ms and backward from 14 to 20."""
    script = Script([name, "b"])
    script.step({f"forward {name}": 10, "forward b": 4, f"backward {name}": 6})
    profile = script.profile()
    steps = script.journal.snapshot().best("train").shown.latest
    runs = [
        OpRun(kind, kind, start * MS, end * MS, **dict(*more)) for kind, start, end, *more in runs
    ]
    rows = dict(enumerate(profile.layers))
    return layerclock.Ops(tuple(assign(runs, steps, script.journal.payers, rows)), profile)


def milliseconds(found):
    return [(op.type, pytest.approx(op.time.median * 1e3)) for op in found.ops]


def test_an_op_goes_to_the_interval_that_holds_its_middle():
    found = listed(
        ("Add", 0, 1), ("Add", 1, 3), ("Mul", 3, 9), ("Early", 9.9, 12), ("Grad", 15, 18)
    )
    assert milliseconds(found["a"].forward) == [("Mul", 6), ("Add", 3)]
    assert milliseconds(found["b"].forward) == [("Early", 2)]
    assert milliseconds(found["a"].backward) == [("Grad", 3)]
    assert found["b"].backward is None
    assert (found["a"].forward.coverage, found["a"].forward.ops[1].calls) == (0.9, 2)
    assert str(found).endswith("Of the forward pass of a (Dense), 60% is Mul, 30% is Add.")


def test_ops_that_overlap_share_the_time():
    found = listed(("Long", 0, 8), ("Short", 2, 6))["a"].forward
    assert (milliseconds(found), found.coverage) == ([("Long", 6), ("Short", 2)], 0.8)


def test_a_loop_gets_what_its_parts_leave_unless_it_holds_the_markers():
    loop = {"encloses": True}
    found = listed(("Call", -1, 19, loop), ("While", 1, 9, loop), ("Mul", 2, 4), ("Mul", 5, 8))
    assert milliseconds(found["a"].forward) == [("Mul", 5), ("While", 3)]


def test_a_kernel_on_a_gpu_goes_by_its_launch():
    found = listed(("Late", 15, 17, {"launched": 11 * MS}))
    assert milliseconds(found["b"].forward) == [("Late", 2)]
    assert found["a"].backward.ops == ()


def test_a_phase_is_listed_whole_whichever_layers_it_works_for():
    script = Script(["a", "b"])
    script.step({"forward a": 4, "backward a": 6, "optimizer a": 6, "optimizer": 4})
    profile = script.profile()
    steps = script.journal.snapshot().best("train").shown.latest
    spans = [("MatMul", 5, 9), ("Sqrt", 10, 15), ("Sqrt", 16, 19), ("Mul", 19, 20)]
    runs = [OpRun(kind, kind, start * MS, end * MS) for kind, start, end in spans]

    def phase(name):
        return layerclock.Ops((assign_to_phase(runs, steps, script.journal.payers, name),), profile)

    assert milliseconds(phase("optimizer")["optimizer"].forward) == [("Sqrt", 8), ("Mul", 1)]
    assert str(phase("optimizer")).endswith("Of the optimizer phase, 80% is Sqrt.")
    assert milliseconds(phase("backward")["backward"].backward) == [("MatMul", 4)]
    assert "metrics: no such phase ran" in str(phase("metrics"))


@pytest.mark.parametrize("name", [*ODD_NAMES, "\x1b[2J"])
def test_names_stay_text(name):
    found = listed(("Mul", 0, 9), name=name)
    assert name.replace("\x1b", r"\x1b") in str(found)
    assert "<img" not in found._repr_html_()
