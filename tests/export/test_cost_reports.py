"""How work, efficiency and memory are printed, saved and compared."""

import dataclasses
import re
from pathlib import Path

import pytest
from made_up import ODD_NAMES, ROOFLINE, contents, profile_of, script_of

import layerclock
from layerclock._model.work import Memory

M = 10**6
# A large Dense layer near its limit, and a pooling layer of many small ops.
TIMES = {"forward pool": 2, "forward dense": 10, "backward dense": 20, "backward pool": 8}
WORK = {
    "forward pool": (0, M, 150),
    "forward dense": (900 * M, 20 * M),
    "backward dense": (1800 * M, 40 * M),
    "backward pool": (0, M, 450),
}


def counted(times=TIMES, work=WORK, roofline=ROOFLINE, saved=3 * M):
    script = script_of(times).weigh({"dense": Memory(4 * M, 4 * M, 8 * M)})
    script.settings["roofline_for"] = lambda *_: roofline
    return script.count(work, saved={"pool": saved}).profile()


def said(printable):
    return " ".join(str(printable).split())


def test_layers_are_ranked_by_the_time_that_they_lose():
    text = said(counted())
    assert "pool 9.80 - 2 MB 2% launches dense 3.00 2.7 G 60 MB 90% arithmetic" in text
    assert "A step does 2.7 GFLOP, at 67.5 GFLOP/s: 68% of the peak." in text
    assert "Most to gain: pool loses 9.8 ms a step, at 2% efficiency." in text
    assert "bound by launches, with 600 small ops" in text


@pytest.mark.parametrize(
    ("dense", "pool", "first"),
    [(50, 10, "pool"), (90, 10, "dense"), (50, 2, "dense")],
    ids=["a good kernel", "a poor kernel", "little to gain elsewhere"],
)
def test_a_large_layer_near_its_limit_does_not_come_first(dense, pool, first):
    """At the roofline, dense takes 27 ms."""
    work = {"forward pool": (0, M), "forward dense": (2700 * M, M)}
    text = said(counted({"forward pool": pool, "forward dense": dense}, work))
    assert re.search(r"Bound by ─+ (\w+)", text)[1] == first
    assert f"Most to gain: {first} loses" in text
    assert ("dense loses more, but already runs at 54%." in text) == (first == "pool")


def test_the_sample_with_costs_opens_whole():
    profile = layerclock.load(Path(__file__).parents[1] / "saved/version_5_costs.json")
    dense = profile["dense"]
    assert (dense.forward_flops + dense.backward_flops, dense.param_bytes) == (2700 * M, 4 * M)
    assert (dense.efficiency, profile["pool"].saved_bytes) == (pytest.approx(0.9), 3 * M)
    assert "all 4 MB 4 MB 8 MB 3 MB 19 MB" in said(profile)
    assert "bound by launches, with 600 small ops" in said(profile)


def test_memory_is_listed_by_kind():
    rows = "dense 4 MB 4 MB 8 MB - 16 MB pool - - - 3 MB 3 MB all 4 MB 4 MB 8 MB 3 MB 19 MB"
    assert rows in said(counted())
    assert "the forward pass ends with 15 MB" in said(counted())


def test_flops_that_are_not_whole_never_look_so():
    profile = counted(work=WORK | {"backward dense": (None, M)})
    text = said(profile)
    assert "dense ? ? ? ? ?" in text
    assert "A step does at least 900 MFLOP" in text
    assert "dense has no efficiency, since Mystery cannot be counted. Of the rest, pool" in text
    assert "layerclock/step/flops" not in profile.scalars()
    row = profile.to_dataframe().set_index("path").loc["dense"]
    assert row[["backward_flops", "bytes_moved", "efficiency", "lost_s"]].isna().all()


@pytest.mark.parametrize(
    ("profile", "sentence"),
    [
        (lambda: counted(roofline=None), "The roofline has not been measured"),
        (lambda: counted(roofline=dataclasses.replace(ROOFLINE, was_busy=True)), "may be too high"),
        (lambda: counted(work=WORK | {"forward dense": (9000 * M, M)}), "above the roofline"),
        (lambda: counted(work={"forward pool": (0, M)}), "No step like these has been counted"),
    ],
)
def test_a_doubt_is_said_in_the_table_and_on_the_page(tmp_path, profile, sentence):
    profile().save(tmp_path / "p.html")
    assert sentence in said(profile())
    assert sentence in (tmp_path / "p.html").read_text("utf-8")


def test_costs_are_saved_and_exported(tmp_path):
    (profile := counted()).save(tmp_path / "p.json")
    assert contents(layerclock.load(tmp_path / "p.json")) == contents(profile)
    row = profile.to_dataframe().set_index("path").loc["dense"]
    figures = ["forward_flops", "bytes_moved", "optimizer_bytes", "efficiency", "lost_s"]
    assert row[figures].tolist() == pytest.approx([900 * M, 60 * M, 8 * M, 0.9, 0.003])
    names = ["step/flops", "step/share_of_peak", "memory/saved", "efficiency/pool"]
    scalars = [profile.scalars()[f"layerclock/{name}"] for name in names]
    assert scalars == pytest.approx([2700 * M, 0.675, 3 * M, 0.02])


def test_a_point_lies_under_the_roof_by_its_efficiency(tmp_path):
    counted(TIMES | {"forward dense": 90, "backward dense": 180}).save(tmp_path / "p.html")
    page = (tmp_path / "p.html").read_text("utf-8")
    ticks = {
        x: float(at) for at, x in re.findall(r'class="y" style="bottom:([\d.]+)%">(.*?)<', page)
    }
    [height] = re.findall(r'title="dense: 2.7 GFLOP.*?bottom:([\d.]+)%', page)
    assert float(height) == ticks["10 G"]
    assert f",{100 - ticks['100 G']:.2f} 100.00," in page


@pytest.mark.parametrize("name", ODD_NAMES)
def test_names_stay_text(tmp_path, name):
    script = script_of({f"forward {name}": 5}).count({f"forward {name}": (M, M)})
    (profile := script.profile()).save(tmp_path / "p.html")
    assert f"Most to gain: {name} loses" in said(profile)
    assert "<img" not in (tmp_path / "p.html").read_text("utf-8")


def test_compare_tells_more_work_from_worse_work():
    times = TIMES | {"forward dense": 20, "backward dense": 40, "backward pool": 18}
    work = WORK | {"forward dense": (1800 * M, M), "backward dense": (3600 * M, M)}
    text = said(layerclock.compare(counted(), counted(times, work, saved=M)))
    assert "step 2.7 G → 5.4 G 68% 19 MB → 17 MB" in text
    assert "dense 2.7 G → 5.4 G 90% 16 MB pool - 2% → 1% 3 MB → 1 MB" in text
    assert "FLOPs" not in said(layerclock.compare(counted(), profile_of(TIMES)))


def test_compare_names_the_layer_whose_update_has_changed():
    before, after = (profile_of(TIMES | {"optimizer dense": x, "optimizer": 1}) for x in (30, 10))
    text = said(layerclock.compare(before, after))
    assert "optimizer 31 ms 11 ms -65% faster dense 30 ms 10 ms -67% faster" in text


def test_a_long_path_loses_its_start_but_stays_its_own():
    passes = [f"forward {'x' * 30}/{each}" for each in ("mlp", "mlp/dense", "dense")]
    script = script_of(dict.fromkeys(passes, 5), parents=True)
    text = str(script.count(dict.fromkeys(passes, (M, M))).profile())
    assert "…/mlp/dense " in text
    assert "…/dense " not in text
