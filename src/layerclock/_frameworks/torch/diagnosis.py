"""What `layerclock doctor` says of PyTorch."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial

import torch

from layerclock._errors import LayerclockError
from layerclock._frameworks.diagnosing import self_test_line, untimed_layer
from layerclock._frameworks.keras import self_test
from layerclock._frameworks.protocol import Framework
from layerclock._frameworks.torch import node_observer
from layerclock._frameworks.torch.isolated_run import IsolatedRun

_STEPS = 3


def lines(framework: Framework) -> Iterator[tuple[str, str]]:
    gpus = range(torch.cuda.device_count())
    for gpu in gpus:
        yield f"GPU:{gpu}", f"{torch.cuda.get_device_name(gpu)}, timed by CUDA events"
    try:
        yield "Node observer", f"for PyTorch {torch.__version__}: {node_observer.load()}"
    except LayerclockError as error:
        yield "Node observer", f"missing, so timing a backward pass costs more. {error}"
    for device in ("cpu", *(f"cuda:{gpu}" for gpu in gpus[:1])):
        yield self_test_line(f"PyTorch on {device}", partial(_failure, device))
    if self_test.runs_on("torch"):
        yield from self_test.lines(framework, "keras", ["eager"])


def _failure(device: str) -> str | None:
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)).to(device)
    x = torch.ones(2, 4, device=device)
    with ExitStack() as undo:
        run = IsolatedRun(undo, model, lambda: model(x).sum(), training=True)
        for _ in range(_STEPS + 1):
            run.step()
        return untimed_layer(run.profile(), _STEPS)
