"""`ops`, `time_layer`, `sweep`, `doctor` and `run`."""

import copy
import subprocess
import sys

import pytest
import torch
from torch import nn

import layerclock
from layerclock._frameworks.dispatch import PYTORCH
from layerclock._frameworks.torch import diagnosis


def test_ops_lists_each_layers_own_and_leaves_no_trace():
    model = layerclock.instrument(
        nn.Sequential(nn.Conv2d(8, 32, 3), nn.BatchNorm2d(32), nn.Dropout())
    )
    x = torch.randn(8, 8, 32, 32)
    model.eval()(x).sum().backward()
    before, gradient, random = (
        copy.deepcopy(model.state_dict()),
        model[0].weight.grad,
        torch.get_rng_state(),
    )
    found = layerclock.ops(model, x)
    assert "aten::conv2d" in [op.type for op in found["0"].forward.ops]
    assert "aten::convolution_backward" in [op.type for op in found["0"].backward.ops]
    assert "aten::batch_norm" in [op.type for op in found["1"].forward.ops]
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model[0].weight.grad is gradient and not model[1].training
    assert torch.equal(torch.get_rng_state(), random)
    model(x).sum().backward()
    assert layerclock.report(model).step.count == 1


@pytest.mark.parametrize(
    ("layer", "shape", "output"),
    [
        (nn.Linear(4, 3), (None, 4), (32, 3)),
        (nn.Conv2d(3, 5, 3, bias=False), (2, 7, 8, 8), (2, 5, 6, 6)),
        (nn.LazyLinear(3), (2, 9), (2, 3)),
        (nn.ReLU(inplace=True), (2, 4), (2, 4)),
        (nn.Embedding(10, 3), (2, 5), (2, 5, 3)),
        (nn.Bilinear(2, 3, 4), [(5, 2), (5, 3)], (5, 4)),
    ],
)
def test_time_layer(layer, shape, output, complaints):
    row = layerclock.time_layer(layer, shape, budget=0.05)
    assert (row.output_shape, row.backward.count) == (output, row.forward.count)
    assert all(weight.grad is None for weight in layer.parameters())
    complaints[:] = [each for each in complaints if "noisy" not in each]


def test_a_sweep_remakes_a_module_or_calls_a_factory():
    options = {"budget": 0.01, "progress": False}
    sizes = {"out_channels": [2, 4], "input_channels": [1, 5]}
    found = layerclock.sweep(nn.Conv2d(3, 8, 3), (2, 3, 8, 8), **sizes, **options)
    assert [point.row.params for point in found.points] == [20, 92, 40, 184]
    found = layerclock.sweep(nn.Linear, (2, 4), in_features=4, out_features=[1, 2], **options)
    assert [point.row.output_shape for point in found.points] == [(2, 1), (2, 2)]


def test_what_cannot_be_timed_says_why():
    with pytest.raises(ValueError, match="eager mode"):
        layerclock.time_layer(nn.ReLU(), (2, 2), execution="xla")
    with pytest.raises(KeyError, match="out_features"):
        layerclock.sweep(nn.Linear(2, 2), (2, 2), out_feature=[1, 2])
    with pytest.raises(layerclock.LayerclockError, match="does not keep its argument 'd_model'"):
        layerclock.sweep(nn.TransformerEncoderLayer(4, 1), (2, 2, 4), nhead=[1, 2])


def test_the_self_test():
    assert ("Self-test", "passed: PyTorch on cpu") in diagnosis.lines(PYTORCH.load())


SCRIPT = """
import itertools, sys, torch
model = torch.nn.Sequential(torch.nn.Linear(2, 2))
optimizer, loss = torch.optim.SGD(model.parameters(), 0.1), torch.nn.MSELoss()
loss(torch.ones(1), torch.ones(1))
with torch.no_grad():
    model(torch.ones(1, 2)), torch.nn.Linear(2, 2)(torch.ones(1, 2))
print(__name__, sys.argv[1:])
for x in itertools.cycle(torch.utils.data.DataLoader(torch.ones(100, 2))):
    loss(model(x), x).backward()
    optimizer.step()
"""


def test_run_times_the_model_that_a_module_trains(tmp_path):
    (tmp_path / "job.py").write_text(SCRIPT)
    line = [
        sys.executable,
        "-m",
        "layerclock",
        "run",
        "--steps",
        "5",
        "-o",
        "p.json",
        "-m",
        "job",
        "-x",
    ]
    printed = subprocess.check_output(line, cwd=tmp_path, text=True, timeout=200)
    assert "__main__ ['-x']" in printed and printed.count("Median step") == 1
    profile = layerclock.load(tmp_path / "p.json")
    assert (profile.model, profile.step_kind, profile.phases.data.count) == (
        "Sequential",
        "loop",
        5,
    )
