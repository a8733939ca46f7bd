"""`time_layer`, `sweep` the doctor and the examples, on Flax and Equinox."""

import runpy
import sys
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import pytest
from flax import linen, nnx
from jax_models import NnxTraining

import layerclock
from layerclock import LayerclockError, sweep, time_layer
from layerclock._cli.main import main

QUICK = {"budget": 0.01}
KEY = jax.random.key(0)
CONVOLUTIONS = {
    "nnx": (lambda: nnx.Conv(3, 8, (3, 3), rngs=nnx.Rngs(0)), "out_features", (2, 6, 6, 3)),
    "linen": (lambda: linen.Conv(8, (3, 3)), "features", (2, 6, 6, 3)),
    "equinox": (lambda: eqx.nn.Conv2d(3, 8, 3, padding=1, key=KEY), "out_channels", (2, 3, 6, 6)),
}


@pytest.fixture(autouse=True)
def unsteady(complaints):
    yield
    complaints[:] = [each for each in complaints if "is noisy" not in each]


@pytest.mark.parametrize("library", CONVOLUTIONS)
def test_a_layer_is_made_again_at_each_point(library):
    make, width, shape = CONVOLUTIONS[library]
    result = sweep(make(), shape, input_channels=5, progress=False, **{width: [2, 4]}, **QUICK)
    assert [point.error for point in result] == [None, None]
    assert [point.row.params for point in result] == [2 * (9 * 5 + 1), 4 * (9 * 5 + 1)]
    assert all(point.row.forward and point.row.backward for point in result)


def test_a_layer_of_an_instrumented_model_is_left_as_it_was():
    training = NnxTraining()
    layerclock.instrument(training.model), training.step()
    before = [np.array(each) for each in training.arrays()]
    row = time_layer(training.model.blocks[0], (8, 4), **QUICK)
    assert (row.type, row.output_shape, bool(row.backward)) == ("NnxBlock", (8, 4), True)
    assert time_layer(training.model, (8, 4), training=False, **QUICK).backward is None
    for ours, theirs in zip(training.arrays(), before, strict=True):
        np.testing.assert_array_equal(ours, theirs)
    assert layerclock.report(training.model).step.count == 1
    with pytest.raises(LayerclockError, match="No predict step"):
        layerclock.report(training.model, "predict")


def test_an_embedding_gets_ids_and_a_factory_its_arguments():
    assert time_layer(nnx.Embed(7, 4, rngs=nnx.Rngs(0)), (2, 3), **QUICK).output_shape == (2, 3, 4)
    result = sweep(linen.Dense, (2, 3), features=[5], dtype="bfloat16", progress=False, **QUICK)
    assert [point.row.output_shape for point in result] == [(2, 5)]


def test_what_cannot_be_swept_says_why():
    layer = nnx.Linear(4, 4, rngs=nnx.Rngs(0))
    with pytest.raises(LayerclockError, match="takes no 'out_feature'"):
        sweep(layer, (2, 4), out_feature=[1])
    with pytest.raises(ValueError, match="Pass input_shape"):
        sweep(layer, out_features=[1])
    with pytest.raises(ValueError, match="execution must be 'xla'"):
        time_layer(layer, (2, 4), execution="graph")


def test_the_doctor_tests_jax(capsys):
    assert main(["doctor"]) == 0
    assert "passed: JAX on cpu" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("command", "line"),
    [(["flax_nnx.py"], "Slowest: "), (["compare_backends.py", "jax", "jax"], "step ")],
)
def test_example(command, line, monkeypatch, capsys):
    pytest.importorskip("keras" if len(command) > 1 else "flax")
    path = str(Path(__file__).parents[3] / "examples" / command[0])
    monkeypatch.setattr(sys, "argv", [path, *command[1:]])
    runpy.run_path(path, run_name="__main__")
    assert any(each.startswith(line) for each in capsys.readouterr().out.splitlines())
