"""A small network under real FHE."""

import copy
import ctypes
import subprocess
import sys
from importlib import metadata
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from concrete import fhe
from concrete.fhe.mlir.converter import Converter
from concrete.ml.quantization.base_quantized_op import QuantizedOp
from concrete.ml.torch.compile import compile_torch_model
from torch import nn

import layerclock
from layerclock import LayerclockError
from layerclock._frameworks.torch.session import sessions

torch.manual_seed(0)
IMAGES = torch.randn(60, 1, 4, 4)
SAMPLE = IMAGES[:1].numpy()


class Net(nn.Module):
    """The export calls both the second call of `act` and the module `act_1` "/act_1"."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.act = nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.ReLU()
        self.stack = nn.ModuleList([nn.Linear(8, 5), nn.Linear(5, 3)])
        self.squash, self.act_1 = nn.Tanh(), nn.ReLU()
        self.head, self.spare = nn.Linear(3, 2), nn.Linear(2, 2)

    def forward(self, x):
        x = self.act(self.norm(self.conv(x))).flatten(1)
        x = self.act(self.stack[0](x))
        return self.head(self.act_1(self.squash(self.stack[1](x))))


def compiled(model, images=IMAGES, **options):
    return compile_torch_model(model, images, n_bits=3, rounding_threshold_bits=3, **options)


@pytest.fixture(scope="module")
def net():
    """Its keys take long to make, so the tests share it."""
    model = Net().eval()
    plain = compiled(copy.deepcopy(model))
    timed = compiled(layerclock.instrument(model))
    outputs = timed.forward(IMAGES[:3].numpy(), fhe="execute")
    profile = layerclock.report(model)
    yield SimpleNamespace(model=model, plain=plain, timed=timed, outputs=outputs, profile=profile)
    layerclock.remove(model)


@pytest.fixture
def tiny():
    model = layerclock.instrument(nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 1)))
    yield model
    layerclock.remove(model)


def test_output_and_bootstraps_are_unchanged(net):
    net.plain.fhe_circuit.keys = net.timed.fhe_circuit.keys
    np.testing.assert_array_equal(net.outputs, net.plain.forward(IMAGES[:3].numpy(), fhe="execute"))
    ours, theirs = (each.fhe_circuit for each in (net.timed, net.plain))
    assert ours.programmable_bootstrap_count == theirs.programmable_bootstrap_count
    assert (ours.complexity, net.profile.bootstraps) == (
        theirs.complexity,
        theirs.programmable_bootstrap_count,
    )
    names = [[node.name for node in each.onnx_model.graph.node] for each in (net.timed, net.plain)]
    assert names[0] == names[1]


def test_an_activation_pays_for_its_own_lookups(net):
    profile = net.profile
    assert (profile["act"].bootstraps, profile["act"].calls) == (8 + 5, 2)
    assert (profile["act_1"].bootstraps, profile["head"].bootstraps) == (3, 0)
    # Rounding takes some for each output. The first also rescales its 8 flattened inputs.
    assert (profile["stack/0"].bootstraps - 8) % 5 == profile["stack/1"].bootstraps % 3 == 0
    assert profile["stack"].bootstraps == sum(profile[f"stack/{i}"].bootstraps for i in "01") > 0
    assert (profile["stack/0"].output_shape, profile["conv"].params) == ((1, 5), 20)


def test_the_markers_fire_in_the_order_of_the_layers(net):
    first = [event for event in net.profile.events if event.step == 0]
    order = [event.path for event in first if event.path and event.path != "stack"]
    assert order == ["conv", "act", "stack/0", "act", "stack/1", "act_1", "head"]


def test_layers_without_a_time_say_why(net):
    notes = {row.path: row.note for row in net.profile if row.note}
    assert notes == {
        "act_1": "fused with squash into one lookup, all counted here",
        "squash": "fused into the lookup of act_1, and counted there",
        "norm": "has no work in the circuit: it was folded into a neighbour, or dropped",
        "spare": "did not run: not called",
    }
    assert [net.profile[name].forward for name in ("squash", "norm", "spare")] == [None] * 3


def test_the_rows_add_up_to_the_run_and_the_first_is_warm_up(net):
    profile = net.profile
    assert (profile.execution, profile.mode, profile.warmup, profile.step.count) == (
        "fhe",
        "predict",
        1,
        2,
    )
    rows = sum(row.forward_self.total for row in profile if row.forward_self)
    assert rows + profile._outside["forward"].total == pytest.approx(profile.step.total)
    assert "outside layers" in str(profile)


def test_every_format_holds_the_bootstraps(net, tmp_path):
    for suffix in ("json", "csv", "html", "prof", "trace.json"):
        net.profile.save(tmp_path / f"p.{suffix}")
    assert str(layerclock.load(tmp_path / "p.json")) == str(net.profile)
    assert net.profile.to_dataframe().set_index("path").bootstraps["act"] == 13
    assert "Bootstraps" in (tmp_path / "p.html").read_text()
    lines = str(net.profile.table(by_type=True)).splitlines()
    assert "16" in next(line for line in lines if line.startswith("ReLU")).split()


def test_reset_new_settings_and_remove(net, capfd):
    layerclock.reset(net.model)
    net.timed.forward(SAMPLE, fhe="execute")
    assert (layerclock.report(net.model).warmup, layerclock.report(net.model).step.count) == (0, 1)
    layerclock.instrument(net.model, only="stack")
    net.timed.forward(SAMPLE, fhe="execute")
    (row,) = layerclock.report(net.model)
    assert row.bootstraps == net.profile["stack"].bootstraps
    layerclock.remove(net.model)
    np.testing.assert_array_equal(net.timed.forward(SAMPLE, fhe="execute"), net.outputs[:1])
    assert capfd.readouterr().out == ""


def test_neither_a_simulation_nor_a_clear_call_passes_for_encrypted_time(tiny, capfd):
    x = torch.randn(20, 2)
    tiny(x).sum().backward()
    quantized = compiled(tiny, x)
    for way in ("simulate", "disable"):
        quantized.forward(x.numpy(), fhe=way)
    tiny(x)
    with pytest.raises(LayerclockError, match="A simulation is not encrypted"):
        layerclock.report(tiny)
    assert layerclock.report(tiny, "train").execution == "eager"
    assert "layerclock" not in capfd.readouterr().out


@pytest.mark.parametrize("option", ["dataflow_parallelize", "auto_parallelize"])
def test_dataflow_is_refused(tiny, option):
    with pytest.raises(LayerclockError, match=f"{option}=True.*Set it to False"):
        compiled(tiny, torch.randn(20, 2), configuration=fhe.Configuration(**{option: True}))


def test_another_release_is_refused(tiny, monkeypatch):
    monkeypatch.setattr(metadata, "version", lambda _: "2.0.0")
    with pytest.raises(LayerclockError, match=r"supports concrete-ml 1\.9, and this is 2\.0\.0"):
        compiled(tiny, torch.randn(20, 2))


def test_concrete_is_patched_only_while_it_compiles_the_model(tiny):
    def patched():
        return vars(Converter)["trace_progress"], QuantizedOp.__call__, nn.Module._slow_forward

    before, x = patched(), torch.randn(20, 2)
    assert "layerclock marker" in compiled(tiny, x).fhe_circuit.mlir
    assert "layerclock" not in compiled(copy.deepcopy(tiny), x).fhe_circuit.mlir
    with pytest.raises(Exception, match="shapes"):
        compiled(tiny, torch.randn(20, 3))
    assert patched() == before


def test_other_messages_are_passed_on(tiny, capfd):
    x = torch.randn(20, 2)
    settings = fhe.Configuration(show_progress=True, progress_title="my title")
    compiled(tiny, x, configuration=settings).forward(x[:1].numpy(), fhe="simulate")
    ctypes.CDLL(None).fflush(None)
    printed = capfd.readouterr().out
    assert "my title" in printed
    assert "layerclock" not in printed


def test_a_new_circuit_starts_a_new_recording_and_saving_one_warns(tiny, tmp_path, complaints):
    x = torch.randn(20, 2)
    first = compiled(tiny, x)
    earlier = sessions[id(tiny)].encrypted
    compiled(tiny, x)
    assert sessions[id(tiny)].encrypted is not earlier
    first.fhe_circuit.server.save(tmp_path / "server.zip")
    assert "holds markers" in complaints.pop()


def test_concrete_may_be_imported_after_instrument():
    code = (
        "import sys, torch, layerclock\n"
        "model = layerclock.instrument(torch.nn.Sequential(torch.nn.Linear(2, 1)))\n"
        "assert 'concrete' not in sys.modules\n"
        "from concrete.ml.torch.compile import compile_torch_model\n"
        "x = torch.randn(9, 2)\n"
        "compile_torch_model(model, x, n_bits=3).forward(x.numpy(), fhe='execute')\n"
        "print(layerclock.report(model))"
    )
    assert b"8 steps timed" in subprocess.check_output([sys.executable, "-c", code])
