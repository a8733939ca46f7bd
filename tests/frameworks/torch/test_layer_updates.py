"""The optimizer's time by layer, and the layers that do nothing."""

import copy
import time
import weakref
from collections import OrderedDict

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch_loops import net

import layerclock
from layerclock._frameworks.torch import layer_updates
from layerclock._frameworks.torch.session import sessions

X = torch.ones(8, 4)


def stack(**parts):
    return nn.Sequential(OrderedDict(parts))


def train(model, optimizer, x=X):
    for _ in range(3):
        optimizer.zero_grad()
        model(x).sum().backward()
        optimizer.step()


class Changes(TorchFunctionMode):
    """When each tensor was last changed in place."""

    def __init__(self):
        super().__init__()
        self.times = {}

    def __torch_function__(self, function, _, args=(), kwargs=None):
        if function.__name__.endswith("_") and not function.__name__.endswith("__"):
            self.times[id(args[0])] = time.monotonic_ns()
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("name", ["SGD", "AdamW", "RMSprop", "Adagrad", "Adadelta"])
def test_each_update_runs_between_its_layers_markers_and_is_unchanged(name):
    model = stack(first=nn.Linear(4, 4), block=net())
    untouched, make = copy.deepcopy(model), getattr(torch.optim, name)
    train(untouched, make(untouched.parameters(), lr=0.1))
    with Changes() as changes:
        train(layerclock.instrument(model), make(model.parameters(), lr=0.1))
    assert all(map(torch.equal, model.parameters(), untouched.parameters()))

    session = sessions[id(model)]
    step, paths = (
        session.journal.snapshot().best("train").shown.latest[-1],
        session.tree.timed_paths(),
    )
    for full_name, weight in model.named_parameters():
        at = changes.times[id(weight)]
        (number,) = step.payers[(step.host_starts <= at) & (at < step.host_ends)]
        owner = paths[session.journal.payers[number].updates[-1]]
        assert owner == full_name.rpartition(".")[0].replace(".", "/")
    profile = layerclock.report(model)
    first, last = profile["block/0"].optimizer, profile["block/2"].optimizer
    assert profile["block"].optimizer.total == pytest.approx(first.total + last.total)
    assert (first._estimated, profile["block/1"].optimizer) == (0, None)


LOOPING = "SGD Adam AdamW Adamax NAdam RAdam ASGD RMSprop Rprop Adagrad Adadelta Adafactor Muon"
OPTIONS = {"SGD": {"momentum": 0.9}, "Adam": {"amsgrad": True}, "RMSprop": {"centered": True}}


@pytest.mark.parametrize("name", [each for each in LOOPING.split() if hasattr(torch.optim, each)])
def test_a_loop_that_ends_after_large_weights_leaves_the_same_state(name, monkeypatch):
    monkeypatch.setattr(layer_updates, "_LARGE", 16)
    sizes = [(4, 4), (4, 2), (2, 8), (8, 4), (4, 1)]
    model = nn.Sequential(*(nn.Linear(*each, bias=False) for each in sizes))
    states = []
    for each in copy.deepcopy(model), layerclock.instrument(model):
        optimizer = getattr(torch.optim, name)(each.parameters(), lr=0.1, **OPTIONS.get(name, {}))
        train(each, optimizer)
        states.append([each.state_dict(), optimizer.state_dict()["state"]])
    torch.testing.assert_close(*states, rtol=0, atol=0)
    assert [row.optimizer._estimated for row in layerclock.report(model)] == [0] * len(sizes)


def test_a_large_weights_temporaries_are_freed_before_the_next_update():
    events = []

    class Lives(TorchFunctionMode):
        def __torch_function__(self, function, _, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if function.__name__ == "lerp_":  # Adam's first op on a weight
                events.append(f"update {result.numel()}")
            elif function.__name__ == "div":
                weakref.finalize(result, events.append, f"free {result.numel()}")
            return result

    model = layerclock.instrument(stack(table=nn.Embedding(2**19, 2), head=nn.Linear(2, 3, False)))
    model(torch.arange(3)).sum().backward()
    with Lives():
        torch.optim.Adam(model.parameters()).step()
    assert events == [f"update {2**20}", f"free {2**20}", "update 6", "free 6"]


def test_a_fused_update_is_split_by_size_as_an_estimate():
    model = layerclock.instrument(stack(a=nn.Linear(4, 4, False), b=nn.Linear(4, 12, False)))
    train(model, torch.optim.Adam(model.parameters(), foreach=True))
    profile = layerclock.report(model)
    large = profile["b"].optimizer
    assert large._estimated == large.total == pytest.approx(0.75 * profile.phases.optimizer.total)


def test_a_sparse_update_is_measured():
    model = layerclock.instrument(stack(table=nn.Embedding(10, 4, sparse=True)))
    train(model, torch.optim.SparseAdam(model.parameters()), torch.arange(3))
    assert layerclock.report(model)["table"].optimizer._estimated == 0


def test_ops_lists_the_programs_optimizer_and_leaves_it_as_it_was():
    model = net()
    assert "a stand-in, AdamW" in str(layerclock.ops(model, X, layer="optimizer"))
    optimizer = torch.optim.Adagrad(model.parameters())
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    train(model, optimizer)
    before = copy.deepcopy([model.state_dict(), optimizer.state_dict()["state"]])
    listed = layerclock.ops(model, X, layer="optimizer")
    assert "this program's Adagrad" in str(listed)
    assert {op.type: op.calls for op in listed["optimizer"].forward.ops}["aten::addcdiv_"] == 4
    after = [model.state_dict(), optimizer.state_dict()["state"]]
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    assert "aten::mean" in [
        op.type for op in layerclock.ops(model, X, layer="loss")["loss"].forward.ops
    ]


class Passing(nn.Module):
    def forward(self, x):
        return x


class Doubling(nn.Module):
    def forward(self, x):
        return x.mul_(2)


@pytest.mark.parametrize("start", [torch.no_grad, torch.inference_mode, None])
def test_only_layers_that_do_nothing_return_their_input(start):
    idle = {"identity": nn.Identity(), "never": nn.Dropout(0), "own": Passing()}
    busy = {"relu": nn.ReLU(True), "doubling": Doubling(), "dropout": nn.Dropout(0.5, True)}
    model = layerclock.instrument(stack(first=nn.Linear(4, 4), **idle, **busy))

    def found(mode):
        return {row.path for row in layerclock.report(model, mode) if row._returns_input}

    if start:
        with start():
            model.eval()(X)
        assert found("predict") - {"own"} == {"identity", "never", "dropout"}
    for _ in range(2):
        model.train()(X)
        with torch.no_grad():
            model.eval()(X)
    # Under `inference_mode`, no tensor says whether it was changed.
    assert found("predict") == set(idle) - ({"own"} if start is torch.inference_mode else set())
