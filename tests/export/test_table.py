"""What a profile looks like."""

import io
import sys

import pytest
from made_up import Script, profile_of
from rich.cells import cell_len
from rich.console import Console

SMALL = {
    "data": 1,
    "forward stem": 2,
    "forward block": 0.001,
    "forward block/conv": 3,
    "forward block/pool": 4,
    "loss": 1,
    "backward block/pool": 20,
    "backward block/conv": 6,
    "optimizer": 3,
}
TYPES = ["Rescaling", "Sequential", "Conv2D", "Pool"]


def body(table):
    """The words of each line of the table proper, without the bars."""
    lines = str(table).partition("──\n")[2].partition("Times are")[0].splitlines()
    return [line.rstrip("█▏▎▍▌▋▊▉").split() for line in lines if line]


def sentence(table):
    return " ".join(str(table).rpartition("\n\n")[2].split())


def test_the_whole_table():
    assert str(profile_of(SMALL, TYPES)) == (
        "net: train, graph mode, CPU, batch 8×4\n"
        "Run 240 ms, 200 samples/s: steady steps 83%, compiling 17%\n"
        "Median step 40 ms; 5 steps timed, 1 warm-up step left out (40 ms)\n"
        "\n"
        "Layer     Type       Forward Backward Total Spread Share\n"
        "───────────────────────────────────────────────────────────────────\n"
        "stem [1]  Rescaling     2.00        -  2.00    ±0%    5% ▋\n"
        "block     Sequential    7.00    26.00 33.00    ±0%   83% ██████████\n"
        "├ conv    Conv2D        3.00     6.00  9.00    ±0%   22% ██▊\n"
        "└ pool    Pool          4.00    20.00 24.00    ±0%   60% ███████▎\n"
        "\n"
        "data                                   1.00    ±0%    2% ▎\n"
        "loss                                   1.00    ±0%    2% ▎\n"
        "optimizer                              3.00    ±0%    7% ▉\n"
        "Times are medians in ms a step, and shares are of the total.\n"
        "To measure what timing itself costs, instrument with every=10.\n"
        "[1] no gradient is computed for it\n"
        "\n"
        "Slowest: the backward pass of block/pool (Pool), at 20 ms, 50% of the step."
    )


def test_sort_top_depth_and_type():
    profile = profile_of(SMALL, ["Conv2D", "Sequential", "Conv2D", "Pool"])

    def labels(**view):
        return [line[0] for line in body(profile.table(**view))[:-3]]

    assert labels(sort="total") == ["block/pool", "block/conv", "stem", "block"]
    assert labels(depth=1) == ["stem", "block"]
    assert body(profile.table(sort="forward"))[3][:4] == ["block", "(own)", "Sequential", "<0.01"]
    assert body(profile.table(depth=1, top=1))[0][:5] == [
        "block",
        "Sequential",
        "7.00",
        "26.00",
        "33.00",
    ]
    assert body(profile.table(top=1))[1] == ["3", "other", "layers", "5.00", "6.00", "11.00", "28%"]
    assert body(profile.table(by_type=True))[1][:6] == [
        "Conv2D",
        "2",
        "layers",
        "5.00",
        "6.00",
        "11.00",
    ]


def test_sorting_by_one_pass():
    profile = profile_of({"forward a": 5, "forward b": 1, "backward b": 9, "backward a": 1})
    orders = [[line[0] for line in body(profile.table(sort=s))] for s in ("forward", "backward")]
    assert orders == [["a", "b"], ["b", "a"]]


@pytest.mark.parametrize("view", [{"sort": "name"}, {"top": 0}, {"depth": -1}])
def test_bad_view(view):
    with pytest.raises(ValueError, match=f"{next(iter(view))} must be"):
        profile_of(SMALL).table(**view)


def test_four_hundred_layers_stay_readable_and_names_whole():
    name = "a_very_long_name_of_a_feed_forward_layer_number"
    paths = [path for b in range(40) for path in (f"s{b}", *(f"s{b}/{name}_{i}" for i in range(9)))]
    profile = profile_of({f"forward {p}": 1 for p in paths} | {f"backward {paths[123]}": 500})
    assert "See all 400 layers" in " ".join(str(profile).split())
    assert "380 other layers" in str(profile.table(top=20))
    assert paths[123] in "".join(line[0] for line in body(profile.table(top=20))[:3])
    assert paths[123] in sentence(profile)
    for table in (profile, profile.table(), profile.table(by_type=True)):
        assert max(map(cell_len, str(table).splitlines())) <= 80
    assert str(profile.table()).count("±") == 400


@pytest.mark.parametrize(
    ("costs", "verdict"),
    [
        ({"data": 9, "forward a": 3, "backward a": 4}, "Slowest: the wait for data, at 9 ms, 56%"),
        ({"data": 6, "forward a": 3, "backward a": 4}, "Slowest: the backward pass of a (Dense)"),
        ({"forward p": 5, "forward p/c": 2}, "of p (Dense), not counting the layers in it"),
    ],
)
def test_the_closing_sentence(costs, verdict):
    assert verdict in sentence(profile_of(costs))


def test_a_stall_that_outweighs_the_rest_is_the_verdict():
    script = Script()
    for stall in (0, 0, 900, 0, 0):
        script.step({"forward a": 1 + stall, "forward b": 5})
    text = " ".join(str(script.profile()).split())
    assert "Lost to the forward pass of a: 900 ms in 1 stall. It is at step 2." in text
    assert "Slowest: the forward pass of a (Dense), at 905 ms, 97% of the run, most of it" in text


def test_spread_is_half_the_interquartile_range():
    script = Script(["a"])
    for cost in (8, 9, 10, 11, 12):
        script.step({"forward a": cost}, mode="predict")
    assert body(script.profile()) == [["a", "Dense", "10.00", "±10%", "100%"]]


def test_names_stay_text():
    name = "[bold]<script>\x1b[2J\n:smile:"
    profile = profile_of({f"forward {name}": 1})
    console = Console(file=io.StringIO())
    console.print(profile)
    for text in (str(profile), console.file.getvalue()):
        assert r"[bold]<script>\x1b[2J\n:smile:" in text
        assert "\x1b" not in text
    html = profile._repr_html_()
    assert "&lt;script&gt;" in html
    assert "<script>" not in html


def test_an_ascii_pipe(monkeypatch):
    stdout = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    monkeypatch.setattr(sys, "stdout", stdout)
    print(profile_of(SMALL | {"forward 層": 1}), flush=True)
    assert b"`" in stdout.buffer.getvalue()
    assert rb"\u5c64" in stdout.buffer.getvalue()


@pytest.mark.parametrize(("gap", "name"), [(3, "the forward pass of a"), (30, "the time between")])
def test_short_gaps_are_not_the_verdict_of_a_short_run(gap, name):
    costs = {f"forward {each}": 2 for each in "abcdefgh"}
    script = Script("abcdefgh").step(costs | {"other": 1500}, warm_up=True)
    for _ in range(6):
        script.wait(gap)
        script.step(costs)
    assert f"Slowest: {name}" in sentence(script.profile())
