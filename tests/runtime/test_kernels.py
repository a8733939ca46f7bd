"""Who pays for the kernels of a compiled program, on made-up timestamps."""

import random
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
from made_up import MS, RECORD, contents

import layerclock
from layerclock._model.records import EXECUTIONS
from layerclock._runtime import positions
from layerclock._runtime.kernels import Group, Kernel, Op, plan
from layerclock._runtime.scopes import Kind, Scope
from layerclock._runtime.selection import Selection
from layerclock._runtime.session import Session

ANATOMY = SimpleNamespace(
    name_of=lambda _: "net",
    is_built=lambda _: True,
    named_parts=lambda holder: list(vars(holder).items()),
    is_leaf=lambda layer: not vars(layer),
    count_params=lambda _: 0,
    weights_in=lambda _: (),
    caveat_for=lambda _: None,
    still_holds=lambda *_: True,
)


class Layer:
    def __init__(self, **parts):
        vars(self).update(parts)


class Compiled:
    """A source that calls a, block/b and block/c, goes back through them, and updates."""

    def __init__(self, calls=1, in_block=True):
        self.model = Layer(a=Layer(), block=Layer(b=Layer(), c=Layer()))
        self.session = Session(self.model, Selection(), ANATOMY)
        self.groups, self.numbers = [], {}
        outer = (Scope(Kind.STEP_BLOCK),) * in_block
        if in_block:
            self._add("step", outer, enters=True)
        for call in ["", "second "][:calls]:
            model, a, block, b, c = (
                Scope(Kind.LAYER, weakref.ref(each))
                for each in (
                    self.model,
                    *vars(self.model).values(),
                    *vars(self.model.block).values(),
                )
            )
            stacks = {"model": [model], "a": [model, a], "block": [model, block]}
            stacks |= {"b": [model, block, b], "c": [model, block, c]}
            for name, stack in stacks.items():
                self._add(call + name, (*outer, *stack), enters=True)
            backward = (*outer, Scope(Kind.PHASE, phase="backward"))
            for name in "cba":
                self._add(f"{call}d{name}", (*backward, *(x.mirrored() for x in stacks[name])))
            self._add(call + "update", (*outer, Scope(Kind.PHASE, phase="optimizer")))

    def _add(self, name, stack, enters=False):
        self.numbers[name] = len(self.groups)
        at = positions.locate(stack, {id(self.model): self.session})
        self.groups.append(Group(at, stack[-1] if enters else None))

    def op(self, name, bytes=1, flops=0):
        return Op(self.numbers.get(name), bytes, flops)

    def run(self, *kernels, batch=1000, on_gpu=False):
        """Each kernel is its milliseconds, then its ops. Records arrive `batch` at a time."""
        self.plan = plan(self.groups, [Kernel(ops) for _, *ops in kernels], {})
        records, now = [], 0
        for _ in range(3):
            for marker, (length, *_) in zip(self.plan.markers, [*kernels, (50,)], strict=True):
                for stamp in np.reshape([*marker.values()], (-1, 3)).tolist():
                    host, device = (len(records), (now, 10**9, 2, 0)) if on_gpu else (now, (0,) * 4)
                    records.append((host, *stamp, 1, EXECUTIONS.index("xla"), *device))
                now += length * MS
        for start in range(0, len(records), batch):
            self.session.journal.take(np.array(records[start : start + batch], RECORD), 0)
        return self.session.report(None)


def milliseconds(*timings):
    return [pytest.approx(each.median * 1e3, abs=1e-3) for each in timings]


def estimates(profile):
    return dict(profile.to_dataframe()[["path", "estimated"]].values)


@pytest.mark.parametrize(("batch", "on_gpu"), [(1000, False), (1, False), (1000, True), (2, True)])
def test_a_kernel_without_a_product_is_split_by_bytes(batch, on_gpu):
    net = Compiled()
    shared = 10, net.op("c", 500), net.op("a", 100), net.op("b", 150), net.op("b", 250)
    profile = net.run(shared, (3, net.op("dc")), batch=batch, on_gpu=on_gpu)
    assert milliseconds(*(row.forward for row in profile), profile.step) == [1, 9, 4, 5, 13]
    assert [(row.path, row.calls, row.fused_with) for row in profile] == [
        ("a", 1, ("block/b", "block/c")),
        ("block", 1, ("a",)),
        ("block/b", 1, ("a", "block/c")),
        ("block/c", 1, ("a", "block/b")),
    ]
    assert (profile.fused, net.plan.hides_products) == (True, False)


def test_only_what_rests_on_a_split_is_an_estimate(tmp_path):
    pytest.importorskip("pandas")
    net = Compiled()
    profile = net.run(
        (100, net.op("a", flops=9)),
        (4, net.op("b"), net.op("c")),
        (100, net.op("da", flops=9)),
        (2, net.op("da"), net.op("update")),
    )
    assert estimates(profile) == {"a": "", "block": "", "block/b": "forward", "block/c": "forward"}
    lines = {line.split()[0]: line for line in str(profile).replace("├ ", "").splitlines() if line}
    assert ["~" in lines[name] for name in ("a", "block", "b", "optimizer")] == [0, 0, 1, 1]
    profile.save(tmp_path / "p.json"), profile.save(tmp_path / "p.html")
    assert contents(layerclock.load(tmp_path / "p.json")) == contents(profile)
    assert "fused with block/c" in (tmp_path / "p.html").read_text("utf-8")


def test_a_product_pays_for_its_kernel_and_several_split_it_by_flops():
    net = Compiled()
    profile = net.run((6, net.op("a", 1, flops=5), net.op("b", 99)))
    assert milliseconds(profile["a"].forward, profile["b"].forward) == [6, 0]
    assert ("~" in str(profile["a"]), "~" in str(profile["b"])) == (False, True)
    assert (profile["b"].fused_with, net.plan.hides_products) == (("a",), False)

    net = Compiled()
    profile = net.run((6, net.op("a", 99, flops=10), net.op("b", 1, flops=20)))
    assert milliseconds(profile["a"].forward, profile["b"].forward) == [2, 4]
    assert net.plan.hides_products


def test_a_product_with_no_owner_is_not_charged_to_the_optimizer_beside_it():
    net = Compiled()
    profile = net.run((1, net.op("a")), (7, net.op(None, flops=3), net.op("update")))
    assert milliseconds(profile.phases.optimizer, profile.phases.other) == [0, 7]
    (line,) = (each for each in str(profile).splitlines() if "no sure owner" in each)
    assert line.split()[4:6] == ["7.00", "88%"]
    assert "~" in next(each for each in str(profile).splitlines() if each.startswith("optimizer"))


def test_what_is_no_part_of_a_call_is_left_out_of_its_step():
    net = Compiled(in_block=False)
    profile = net.run(
        (9, net.op("update")),
        (1, net.op("a")),
        (2, net.op("dc")),
        (9, net.op("update")),
        (8, net.op("update", 3), net.op("da", 1)),
        (9, net.op("update")),
    )
    assert milliseconds(profile.step, profile["a"].backward) == [5, 2]
    assert (profile.step.count, profile.mode, profile.dropped) == (3, "train", 0)


@pytest.mark.parametrize("flops", [0, 1])
def test_a_small_kernel_may_run_during_another_step_and_a_product_may_not(flops):
    net = Compiled(calls=2, in_block=False)
    order = ["a", "second a", "da", "second b", "second da"]
    profile = net.run(*((1, net.op(name, flops=flops)) for name in order))
    assert (profile.step.count, net.plan.mixes_steps) == (6, bool(flops))
    assert profile.step.total == pytest.approx(3 * 5e-3)


@pytest.mark.parametrize("seed", range(20))
def test_any_schedule_keeps_the_rows_the_calls_and_the_total(seed):
    net, rng = Compiled(), random.Random(seed)
    names = [None, *net.numbers]
    kernels = [
        (1, *(net.op(x, rng.randrange(99), rng.choice([0, 0, 5])) for x in rng.sample(names, size)))
        for size in rng.choices([1, 2, 4], k=12)
    ]
    profile = net.run((1, net.op("step")), *kernels, batch=rng.randrange(1, 30))
    assert {row.path: (row.calls, row.backward.count) for row in profile} == dict.fromkeys(
        ["a", "block", "block/b", "block/c"], (1, 3)
    )
    assert milliseconds(profile.step) == [13]
    assert min(row.forward.min for row in profile) >= 0
