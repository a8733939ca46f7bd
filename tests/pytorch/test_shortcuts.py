"""The shortcuts must write exactly the records that the walker would."""

import contextlib
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import layerclock
from layerclock import _core
from layerclock._frameworks.torch import hooks, shortcuts
from layerclock._frameworks.torch.walker import sessions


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
    written = [payers[each] if each >= 0 else each for each in _core.read(start)[0]["code"]]
    shapes = [row.output_shape for row in layerclock.report(model)]
    layerclock.remove(model)
    return written, shapes


@pytest.mark.parametrize("settings", [{}, {"depth": 1}])
@pytest.mark.parametrize("scope", [contextlib.nullcontext, layerclock.step])
def test_they_change_no_record(scope, settings):
    quick = records(scope, settings)
    long_ways = {
        "call_module": mock.Mock(side_effect=lambda *args: hooks._call_inside(*args[3:], None)),
        "node_hook": mock.Mock(side_effect=lambda walker, mark, otherwise: otherwise),
    }
    with mock.patch.multiple(shortcuts, **long_ways):
        assert records(scope, settings) == quick
    assert all(each.called for each in long_ways.values())
