"""`time_layer`, `sweep` and the commands, on whichever backend Keras has."""

import random
import subprocess
import sys

import numpy as np
import pytest
from keras import layers
from keras_models import STACK_PATHS, paths, stack, steps, values

import layerclock
from layerclock._cli.main import main


@pytest.fixture(autouse=True)
def noise_is_no_fault(complaints):
    yield
    complaints[:] = [message for message in complaints if "is noisy" not in message]


@pytest.mark.parametrize(
    ("make", "given", "params", "output_shape"),
    [
        (lambda: layers.Conv2D(4, 3, name="it"), (2, 5, 5, 3), 112, (2, 3, 3, 4)),
        (lambda: layers.MultiHeadAttention(1, 2, name="it"), [(2, 3, 2), (2, 5, 2)], 24, (2, 3, 2)),
        (lambda: layers.Embedding(10, 4, name="it"), (2, 3), 40, (2, 3, 4)),
        (lambda: layers.Concatenate(name="it"), [np.ones((2, 3)), (2, 1)], 0, (2, 4)),
    ],
)
def test_time_layer_does_not_build_the_layer(make, given, params, output_shape):
    layer, state = make(), random.getstate()
    row = layerclock.time_layer(layer, given, budget=0.01)
    assert (row.path, row.params, row.output_shape) == ("it", params, output_shape)
    assert row.forward.count == row.backward.count >= 3
    assert (layer.built, random.getstate()) == (False, state)


def test_time_layer_leaves_statistics_and_seeds_as_they_were():
    before = values(model := stack())
    row = layerclock.time_layer(model.get_layer("block"), (8, 4), budget=0.01)
    assert (row.type, row.params) == ("Sequential", 36)
    np.testing.assert_equal(values(model), before)


def test_a_sweep_varies_a_layer_of_a_model_and_a_class():
    layer = stack().get_layer("first")
    options = {"budget": 0.01, "progress": False, "training": False}
    result = layerclock.sweep(layer, units=[1, 2], input_channels=3, **options)
    assert [point.row.params for point in result] == [4, 8]
    assert (result.points[1].input_shape, layer.count_params()) == ((32, 3), 20)
    (point,) = layerclock.sweep(layers.Dense, (2, 3), units=[5], **options)
    assert (point.row.params, point.row.backward) == (20, None)


def test_the_model_command(tmp_path):
    stack().save(tmp_path / "m.keras")
    assert main(["model", f"{tmp_path}/m.keras", "--steps", "3", "-o", f"{tmp_path}/m.json"]) == 0
    profile = layerclock.load(tmp_path / "m.json")
    assert (profile.mode, paths(profile), profile.step.count) == ("train", STACK_PATHS, 3)


SCRIPT = """
import keras, numpy as np
inner = keras.Sequential([keras.layers.Dense(2, name="dense")], name="inner")
model = keras.Sequential([inner], name="fitted")
model.compile("sgd", "mse")
model.fit(np.ones((8, 2)), np.ones((8, 2)), batch_size=2, verbose=0)
"""


def test_the_run_command(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    line = [sys.executable, "-m", "layerclock", "run", "-o", "p.json", "train.py"]
    result = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True, timeout=200)
    assert (result.returncode, result.stdout.count("Median step")) == (0, 1), result.stderr
    profile = layerclock.load(tmp_path / "p.json")
    assert [len(seconds) for name, _, seconds in profile.lifecycle.get_stats()][:2] == [1, 1]
    assert (profile.model, paths(profile), steps(profile)) == (
        "fitted",
        ["inner", "inner/dense"],
        4,
    )
