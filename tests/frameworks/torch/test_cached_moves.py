"""A cached move into a layer must write exactly the records that working it out again would."""

import contextlib
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import layerclock
from layerclock import _core
from layerclock._frameworks.torch.session import sessions
from layerclock._runtime.tracker import ThreadTracker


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
    original, found = ThreadTracker.enter_known_layer, []

    def spy(*args):
        found.append(original(*args))
        return found[-1]

    with mock.patch.object(ThreadTracker, "enter_known_layer", spy):
        cached = records(scope, settings)
    assert any(found)
    with mock.patch.object(ThreadTracker, "enter_known_layer", return_value=None):
        assert records(scope, settings) == cached
