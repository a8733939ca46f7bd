"""The examples run, and print a table of their model."""

import runpy
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    ("example", "library", "lines"),
    [
        ("pytorch_resnet.py", "torchvision", ["layer4 ", "optimizer "]),
        ("fastai_learner.py", "fastai", ["        train_zero_grad called 32 times", "data "]),
        ("encrypted_model.py", "concrete.ml", ["conv_act ", "outside layers "]),
    ],
)
def test_example(example, library, lines, capsys):
    pytest.importorskip(library)
    runpy.run_path(str(Path(__file__).parents[3] / "examples" / example), run_name="__main__")
    printed = capsys.readouterr().out.splitlines()
    for start in [*lines, "Slowest: "]:
        assert any(line.startswith(start) for line in printed), start
