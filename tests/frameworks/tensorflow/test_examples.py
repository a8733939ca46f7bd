"""The examples run, and print a table of their model."""

import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[3] / "examples"


@pytest.mark.parametrize(
    ("example", "rows"),
    [
        ("slow_pooling.py", ["slow_pool ", "stock_pool "]),
        ("stages.py", ["├ softmax ", "└ mix "]),
        ("own_loop.py", ["augment ", "optimizer "]),
    ],
)
def test_example(example, rows, capsys):
    runpy.run_path(str(EXAMPLES / example), run_name="__main__")
    lines = capsys.readouterr().out.splitlines()
    for start in [*rows, "Slowest: "]:
        assert any(line.startswith(start) for line in lines), start


def test_channel_sweep(tmp_path, capsys):
    example = runpy.run_path(str(EXAMPLES / "channel_sweep.py"))
    example["main"](tmp_path / "sweep.png", budget=0.01)
    printed = capsys.readouterr().out
    assert [f"conv_{n}: predict" in printed for n in "123"] == [True] * 3
    assert "failed" not in printed
    assert (tmp_path / "sweep.png").read_bytes().startswith(b"\x89PNG")
