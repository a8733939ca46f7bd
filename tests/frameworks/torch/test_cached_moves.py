"""A cached move into a layer must write exactly the records that working it out again would."""

import contextlib
import itertools
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import layerclock
from layerclock import _core
from layerclock._frameworks.torch import hooks, node_observer, node_owners
from layerclock._frameworks.torch.session import sessions
from layerclock._frameworks.torch.tracker import TorchTracker
from layerclock._model.records import Signal


class Busy(nn.Module):
    """It has a shared module, a region, checkpoints, a loss and an output that is no tensor."""

    def __init__(self):
        super().__init__()
        self.shared, self.rnn, self.loss = nn.Linear(4, 4), nn.GRU(4, 4), nn.MSELoss()
        self.block = nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True), nn.Linear(4, 4))

    def forward(self, x):
        x = self.shared(x)
        for reentrant in (True, False):
            x = checkpoint(lambda x: self.block(x.sin()).cos(), x, use_reentrant=reentrant)
        with layerclock.region("again"):
            x = self.shared(x)
        return self.loss(self.rnn(x)[0], x)


def records(scope, settings):
    model, start = layerclock.instrument(Busy(), **settings), _core.position()
    for rows in (8, 8, 3):
        with scope():
            (model(torch.ones(rows, 4)) + model(torch.ones(rows, 4))).backward()
    payers = sessions[id(model)].journal.payers
    written = [payers[each] if each >= 0 else int(each) for each in _core.read(start)[0]["code"]]
    shapes = [row.output_shape for row in layerclock.report(model)]
    layerclock.remove(model)
    return written, shapes


@pytest.mark.parametrize("settings", [{}, {"depth": 1}])
@pytest.mark.parametrize("scope", [contextlib.nullcontext, layerclock.step])
def test_they_change_no_record(scope, settings):
    with mock.patch.object(hooks, "_call_unknown", wraps=hooks._call_unknown) as in_python:
        cached, calls = records(scope, settings), in_python.call_count
        with mock.patch.object(TorchTracker, "remember_layer"):
            assert records(scope, settings) == cached
    assert calls < (in_python.call_count - calls) * 0.7


@pytest.mark.parametrize("scope", [contextlib.nullcontext, layerclock.step])
def test_hooks_on_the_nodes_give_the_same_records_as_the_observer(scope):
    def without_breaks(written):
        return [key for key, _ in itertools.groupby(x for x in written if x != Signal.BREAK)]

    with mock.patch.object(node_owners, "nodes_behind", side_effect=AssertionError):
        observed = records(scope, {})[0]
    with mock.patch.object(node_observer, "is_available", return_value=False):
        assert without_breaks(records(scope, {})[0]) == without_breaks(observed)


def test_layers_without_a_row_write_nothing():
    def count(width):
        blocks = (nn.Sequential(*(nn.Linear(4, 4) for _ in range(width))) for _ in range(2))
        model, start = layerclock.instrument(nn.Sequential(*blocks), depth=1), _core.position()
        for _ in range(3):
            model(torch.ones(1, 4)).sum().backward()
        layerclock.remove(model)
        return _core.position() - start

    assert count(1) == count(10)


def test_without_a_compiler_it_says_so_and_goes_on(monkeypatch, tmp_path, complaints):
    monkeypatch.setenv("LAYERCLOCK_CACHE", str(tmp_path))
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert not node_observer.is_available.__wrapped__()
    assert "'no-such-compiler' was not found" in complaints.pop()
