"""Each format, opened by the program that it is for."""

import csv
import pstats
import sys
from xml.etree import ElementTree

import matplotlib
import pandas
import pytest
import snakeviz.stats
from made_up import ODD_NAMES, Script, gpu_profile_of, profile_of
from traces import tracks_of

import layerclock
from layerclock._model.records import Signal, run_tag

matplotlib.use("agg")

COSTS = {
    "data": 1,
    "forward stem": 2,
    "forward block": 1,
    "forward block/conv": 3,
    "loss": 1,
    "backward block/conv": 8,
    "optimizer": 4,
}


@pytest.fixture
def export(tmp_path):
    def export(suffix, profile=None):
        (profile or profile_of(COSTS)).save(path := tmp_path / f"p{suffix}")
        return path

    return export


def odd_profile():
    return profile_of({f"forward {name}": 1 for name in ODD_NAMES})


def test_csv_and_dataframe_hold_the_same_rows(export):
    frame = profile_of(COSTS).to_dataframe()
    assert frame["path"].tolist() == ["stem", "block", "block/conv"]
    assert frame["forward_median_s"].tolist() == [0.002, 0.004, 0.003]
    assert frame["backward_median_s"].isna().tolist() == [True, False, False]
    from_csv = pandas.read_csv(export(".csv"))
    assert list(from_csv) == list(frame)
    pandas.testing.assert_frame_equal(
        *(
            each.select_dtypes("number")[list(frame.select_dtypes("number"))]
            for each in (frame, from_csv)
        )
    )


def test_no_cell_of_a_csv_is_a_formula(export):
    with open(export(".csv", odd_profile()), encoding="utf-8-sig", newline="") as file:
        paths = [row["path"] for row in csv.DictReader(file)]
    assert [path.removeprefix("'") for path in paths] == ODD_NAMES
    assert not any(path.startswith(tuple("=+-@")) for path in paths)


@pytest.mark.parametrize(("module", "use"), [("pandas", "to_dataframe"), ("matplotlib", "plot")])
def test_a_missing_library_is_named(monkeypatch, module, use):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(layerclock.LayerclockError, match=f"pip install {module}"):
        getattr(profile_of(COSTS), use)()


def test_pstats_tree_adds_up_to_the_step(export):
    stats = pstats.Stats(str(export(".prof")))
    tree = snakeviz.stats.json_stats(stats)
    assert set(tree["train:0(step)"]["children"]) == {
        f"phase:0({phase})" for phase in ("data", "forward", "loss", "backward", "optimizer")
    }
    assert set(tree["phase:0(forward)"]["children"]) == {"forward:0(stem)", "forward:0(block)"}
    assert set(tree["backward:0(block)"]["children"]) == {"backward:0(block/conv)"}
    assert tree["forward:0(block)"]["stats"] == pytest.approx([5, 5, 0.005, 0.020])
    assert stats.total_tt == pytest.approx(0.1) == tree["train:0(step)"]["stats"][3]


def test_pstats_names_cannot_open_a_tag(export):
    names = [name for *_, name in pstats.Stats(str(export(".prof", odd_profile()))).stats]
    assert "層 слой" in names
    assert not any("<" in name for name in names)


def test_trace_nests_layers_in_phases_in_steps(export):
    (spans,) = tracks_of(export(".trace.json")).values()
    assert [(start / 1e3, end / 1e3, name) for start, end, name in spans[:6]] == [
        (0, 20, "step 0"),
        (0, 1, "data"),
        (1, 7, "forward"),
        (1, 3, "stem"),
        (3, 7, "block"),
        (4, 7, "block/conv"),
    ]


def test_trace_has_a_track_for_each_replica_gpu_and_overlapping_thread(export):
    merged = layerclock.merge([profile_of(COSTS)] * 2)
    assert [process for process, _ in tracks_of(export(".trace.json", merged))] == [
        f"net (train, worker {number} CPU)" for number in (0, 1)
    ]
    on_gpus = gpu_profile_of(("forward a", 0.1, 4, 2), ("forward b", 0.1, 2, 3))
    assert {track for _, track in tracks_of(export(".trace.json", on_gpus))} == {"GPU:0", "GPU:1"}

    script = Script()
    for thread_id in (1, 2):
        script.signal(Signal.RUN_BEGIN, run_tag("train"), thread_id)
        script.spend("forward a", 1, thread_id)
    for thread_id in (1, 2):
        script.signal(Signal.STEP_END, run_tag("train"), thread_id)
        script.signal(Signal.RUN_END, thread_id=thread_id)
        script.wait(1)
    assert [t for _, t in tracks_of(export(".trace.json", script.profile()))] == ["CPU", "CPU #2"]


def test_a_whisker_is_half_the_interquartile_range_however_skewed_the_times():
    script = Script(["a"])
    for step in range(41):
        script.step({"forward a": 20 + 300 * (step > 25)})
    ax = (figure := script.profile().plot()).axes[0]
    (((low, _), (high, _)),) = ax.collections[0].get_segments()
    assert high - low == pytest.approx(300)
    matplotlib.pyplot.close(figure)


def test_chart_is_sorted_and_stacked():
    ax, _ = (figure := profile_of(COSTS).plot()).axes
    labels = [label.get_text() for label in ax.get_yticklabels()]
    assert labels == ["block/conv", "stem", "block (own)", "optimizer", "data", "loss"]
    forward, backward, _ = (
        [(bar.get_x(), bar.get_width()) for bar in bars] for bars in ax.containers
    )
    assert (forward[0], backward[0]) == (pytest.approx((0, 3)), pytest.approx((3, 8)))
    matplotlib.pyplot.close(figure)


@pytest.mark.filterwarnings("error")
def test_images_keep_names_as_text(export):
    assert matplotlib.image.imread(export(".png", odd_profile())).shape[1] == 1200
    texts = {each.text for each in ElementTree.parse(export(".svg", odd_profile())).iter()}
    assert texts.issuperset(ODD_NAMES)


def test_a_notebook_shows_a_profile_and_a_comparison_as_text():
    for shown in (odd_profile(), layerclock.compare(odd_profile(), odd_profile())):
        assert "&lt;img" in shown._repr_html_()
        assert "<img" not in shown._repr_html_()
