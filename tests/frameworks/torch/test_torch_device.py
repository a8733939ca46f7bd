"""What must hold on any device. On a real GPU, these are the tests marked `gpu`."""

import copy
from collections import OrderedDict
from itertools import pairwise

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import layerclock
from layerclock._analysis.collector import collector

LEAVES = ["first", "block/0", "block/1", "block/2", "head"]


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


def model_on(device, block=nn.Sequential):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("PyTorch sees no GPU")
    middle = block(nn.Linear(64, 64), nn.Tanh(), nn.Dropout(0.1))
    parts = OrderedDict(first=nn.Linear(64, 64), block=middle, head=nn.Linear(64, 64))
    return nn.Sequential(parts).to(device)


def train(model, steps=4, autocast=False):
    torch.manual_seed(1)
    device = model.first.weight.device
    x, optimizer = torch.randn(32, 64, device=device), torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(steps):
        with layerclock.step():
            optimizer.zero_grad()
            with torch.autocast(device.type, enabled=autocast):
                loss = nn.MSELoss()(model(x).float(), x)
            loss.backward()
            optimizer.step()


def assert_whole(profile, device, steps):
    assert profile.clock == {"cpu": "steady_clock", "cuda": "cuda_events"}[device]
    assert (profile.step.count, profile.dropped) == (steps, 0)
    for path in LEAVES:
        assert profile[path].forward.count == profile[path].backward.count == steps
        assert (profile[path].forward_host is not None) == (device == "cuda")
    assert profile["head"].forward.min > 0 < profile["head"].backward.min
    phases = sum(each.total for each in profile.phases.values() if each)
    assert phases == pytest.approx(profile.step.total)


def test_layers_are_timed_in_the_order_in_which_they_ran(device):
    model = layerclock.instrument(model_on(device))
    train(model)
    profile = layerclock.report(model)
    assert_whole(profile, device, steps=3)
    spans = [each for each in profile.events if each.step == 1 and each.path in LEAVES]
    spans.sort(key=lambda each: (each.start, each.end))
    assert all(earlier.end <= later.start for earlier, later in pairwise(spans))
    ends = [(each.path, each.phase) for each in spans if each.path in ("first", "head")]
    assert ends == [
        ("first", "forward"),
        ("head", "forward"),
        ("head", "backward"),
        ("first", "backward"),
    ]


@pytest.mark.parametrize(("block", "autocast"), [(nn.Sequential, True), (Checkpointed, False)])
def test_weights_equal_those_of_an_untouched_twin(device, block, autocast):
    model = model_on(device, block)
    twin = copy.deepcopy(model)
    train(twin, autocast=autocast)
    train(layerclock.instrument(model), autocast=autocast)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)
    assert_whole(layerclock.report(model), device, steps=3)


def test_no_step_is_lost_to_a_harvest(device, monkeypatch):
    monkeypatch.setattr(collector, "read_every", 50)
    model = layerclock.instrument(model_on(device))
    train(model, steps=100)
    assert_whole(layerclock.report(model), device, steps=99)


@pytest.mark.gpu
def test_a_side_stream_is_followed():
    model = layerclock.instrument(model_on("cuda"))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        train(model)
    assert_whole(layerclock.report(model), "cuda", steps=3)


@pytest.mark.gpu
def test_a_step_can_be_captured_into_a_cuda_graph_and_is_then_left_out():
    model = layerclock.instrument(model_on("cuda").eval())
    x, graph = torch.randn(32, 64, device="cuda"), torch.cuda.CUDAGraph()
    with torch.no_grad():
        expected = [model(x) for _ in range(3)][-1]
        with torch.cuda.graph(graph):
            replayed = model(x)
    graph.replay()
    torch.testing.assert_close(replayed, expected)
    profile = layerclock.report(model)
    assert profile.step.count == 2
    assert any("CUDA graph" in note for note in profile.notes)
