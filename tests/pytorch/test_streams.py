"""Which CUDA stream each marker goes to. No GPU is needed: modules and streams only pretend."""

import threading
from collections import OrderedDict

import pytest
import torch
from torch import nn

import layerclock
from layerclock import _core
from layerclock._results.streams import SharedStream
from layerclock._torch import gpus
from layerclock._torch.walker import sessions

FIRST, SECOND = 101, 102


@pytest.fixture
def written(monkeypatch):
    """A tensor of n columns is on GPU n - 2. Returns the (site, stream) of each stamp."""
    stamps, streams = [], {device: SharedStream(FIRST + device) for device in (0, 1)}

    def write(triples, _lane, stream=0):
        stamps.extend((site, stream) for site in triples[1::3])

    def gpu_of(value):
        return value.shape[-1] - 2 if isinstance(value, torch.Tensor) else None

    monkeypatch.setattr(gpus, "gpu_of", gpu_of)
    monkeypatch.setattr(gpus, "current_stream", streams.__getitem__)
    monkeypatch.setattr(_core, "write", write)
    monkeypatch.setattr(
        _core, "lend", lambda stream, _, shared: shared and stamps.append(("shared", stream))
    )
    return stamps


def test_a_layers_closing_marker_is_on_the_gpu_that_did_its_work(written):
    parts = OrderedDict(a=nn.Linear(2, 2), b=nn.Linear(2, 3), c=nn.Linear(3, 3))
    model = layerclock.instrument(nn.Sequential(parts))
    model(torch.ones(1, 2)).sum().backward()
    session = sessions[id(model)]
    sites, paths = session.journal.sites, session.tree.timed_paths()
    closing = {
        f"{sites[site].phase} {paths[sites[site].layers[-1]]}": stream
        for (site, _), (_, stream) in zip(written, written[1:], strict=False)  # noqa: RUF007
        if site >= 0 and sites[site].layers
    }
    homes = {"a": FIRST, "b": SECOND, "c": SECOND}
    assert closing == {f"{p} {n}": s for p in ("forward", "backward") for n, s in homes.items()}


def test_two_threads_on_one_stream_are_noticed(written):
    model = layerclock.instrument(nn.Sequential(nn.Linear(2, 2)))
    for _ in range(2):
        model(torch.ones(1, 2))
    assert ("shared", FIRST) not in written
    with layerclock.step():
        other = threading.Thread(target=model, args=(torch.ones(1, 2),))
        other.start()
        other.join()
    assert ("shared", FIRST) in written


def test_without_a_driver_steps_on_a_gpu_are_left_out_and_not_timed_on_the_host(monkeypatch):
    monkeypatch.setattr(gpus, "gpu_of", lambda _: 0)
    monkeypatch.setattr(gpus, "current_stream", lambda _: SharedStream(_core.UNREACHABLE_STREAM))
    model = layerclock.instrument(nn.Sequential(nn.Linear(2, 2)))
    model(torch.ones(1, 2))
    with pytest.raises(layerclock.LayerclockError, match="CUDA driver reported an error"):
        layerclock.report(model)
