"""Rounds, noise and a sweep's outputs, on a made-up clock."""

import csv
import itertools
import json
import random

import pytest
from made_up import ODD_NAMES, Script

import layerclock
from layerclock._microbench import rounds, sweeping
from layerclock._microbench.grid import Grid


class Machine:
    """A step of a point costs `cost(point, seconds so far)` milliseconds in each pass."""

    def __init__(self, cost):
        self.cost, self.now, self.order = cost, 0.0, []

    def sweep(self, budget=1.0, name="conv", progress=False, **axes):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(rounds, "clock", lambda: self.now)
            grid = Grid.parse(axes)
            return sweeping.run(name, grid, lambda _, point: Bench(self, point), budget, progress)


class Bench:
    bytes = 0

    def __init__(self, machine, point):
        self.machine, self.point = machine, point
        self.reset()
        self.step()

    def step(self):
        cost = self.machine.cost(self.point, self.machine.now)
        self.script.step({"forward a": cost, "backward a": cost})
        self.machine.now += 2 * cost / 1e3
        self.machine.order.append(self.point)

    def reset(self):
        self.script = Script(["a"])

    def profile(self):
        return self.script.profile()


def medians(result):
    return [point.row and round(point.row.forward.median * 1e3, 6) for point in result]


def test_a_steady_layer_stops_early_and_its_warm_up_is_left_out():
    machine = Machine(lambda _, now: 20 if now < 0.05 else 2)
    (point,) = machine.sweep(budget=5, size=[1])
    assert (point.row.forward.max, point.noisy) == (0.002, False)
    assert machine.now < 0.5


def test_a_noisy_layer_uses_its_budget_and_says_so():
    draws = random.Random(0)
    machine = Machine(lambda *_: draws.uniform(1, 20))
    result = machine.sweep(budget=1, size=[1])
    assert result.points[0].noisy
    assert 1 < machine.now < 1.2
    assert "noisy" in str(result)


def test_a_step_longer_than_the_budget_runs_three_times():
    (point,) = Machine(lambda *_: 1000).sweep(budget=0.1, size=[1])
    assert (point.row.forward.count, point.noisy) == (3, True)


def test_drift_does_not_look_like_a_trend():
    """The machine gets three times as slow. One point after another would show all of that."""
    times = medians(Machine(lambda _, now: 2 + now / 2).sweep(size=list(range(8))))
    assert max(times) / min(times) < 1.1


def test_a_slow_point_spans_the_run_like_a_fast_one():
    machine = Machine(lambda point, now: point["size"] * (1 + now))
    machine.sweep(size=[2, 40])
    turns = [size for size, _ in itertools.groupby(point["size"] for point in machine.order)]
    assert turns.count(40) >= 5


def test_an_error_in_a_later_step_fails_only_that_point():
    def cost(point, now):
        if point["size"] == 2 and now > 0.5:
            raise MemoryError("out of memory")
        return point["size"]

    result = Machine(cost).sweep(size=[1, 2, 3])
    assert medians(result) == [1, None, 3]
    assert "[1] MemoryError: out of memory" in str(result)


@pytest.mark.parametrize(("moment", "kept"), [(0.25, 2), (0.6, 4)])
def test_ctrl_c_keeps_the_points_timed_so_far(moment, kept, complaints):
    def cost(point, now):
        if now > moment:
            raise KeyboardInterrupt
        return point["size"]

    result = Machine(cost).sweep(size=[1, 2, 3, 4])
    assert result.interrupted
    assert medians(result) == [point.values["size"] for point in result]
    assert f"Interrupted, with {kept} of 4 points" in str(result)
    assert "interrupted" in complaints.pop()


def test_a_large_grid_runs_in_groups(monkeypatch, capsys):
    monkeypatch.setattr(sweeping, "_MOST_POINTS", 2)
    result = Machine(lambda point, _: point["size"]).sweep(size=range(1, 6), progress=True)
    assert medians(result) == [1, 2, 3, 4, 5]
    assert "100% of 5 points" in capsys.readouterr().err


@pytest.fixture(scope="module")
def result():
    def cost(point, _):
        return 30 / point["filters"] * point["channels"]

    return Machine(cost).sweep(filters=[10, 0, 5], channels=[1, 2], budget=0.2)


def test_the_table(result):
    lines = str(result).splitlines()
    assert lines[0] == "conv: train, graph mode, CPU, input 8×4"
    assert lines[4].split() == ["10", "1", "3.00", "3.00", "6.00", "±0%", "0"]
    assert lines[6].split() == ["0", "1", "-", "-", "-", "failed", "[1]"]


def test_csv_json_and_dataframe_agree(result, tmp_path):
    result.save(tmp_path / "s.csv")
    result.save(tmp_path / "s.json")
    rows = list(csv.DictReader((tmp_path / "s.csv").read_text("utf-8-sig").splitlines()))
    points = json.loads((tmp_path / "s.json").read_text())["points"]
    totals = [0.006, 0.012, None, None, 0.012, 0.024]
    assert [float(row["total_s"]) if row["total_s"] else None for row in rows] == totals
    assert [point["total_s"] for point in points] == totals
    assert result.to_dataframe().groupby("filters").total_s.max()[5] == 0.024
    assert points[2]["error"].startswith("ZeroDivisionError")
    with pytest.raises(ValueError, match=r"Use \.csv, \.json"):
        result.save(tmp_path / "s.html")


def test_lines_and_heat_map(result):
    from matplotlib.figure import Figure

    lines, heat = Figure().subplots(2)
    result.plot(ax=lines, part="forward")
    drawn = [line.get_xydata()[1:].tolist() for line in lines.lines[::2]]
    assert drawn == [[[5, 6], [10, 3]], [[5, 12], [10, 6]]]
    result.plot("heatmap", x="channels", ax=heat)
    assert heat.images[0].get_array().tolist() == [[6, 12], [None, None], [12, 24]]
    with pytest.raises(layerclock.UnknownNameError, match="It has filters, channels"):
        result.plot(x="size")


def test_names_stay_text(tmp_path):
    result = Machine(lambda *_: 9).sweep(0.1, ODD_NAMES[0], kind=ODD_NAMES, size=range(8))
    assert all(name in str(result) for name in ODD_NAMES)
    assert "<img" not in result._repr_html_()
    for suffix in ("svg", "png", "csv"):
        result.save(tmp_path / f"s.{suffix}")
    assert "<img" not in (tmp_path / "s.svg").read_text()
    assert "\n'=1+1," in (tmp_path / "s.csv").read_text()
