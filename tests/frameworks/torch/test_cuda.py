"""PyTorch on the stand-in for CUDA, and with no driver at all."""

from importlib.util import find_spec
from pathlib import Path

import fake_gpu
import pytest
import torch
from torch import nn

import layerclock
from layerclock import _core
from layerclock._frameworks.torch import gpus
from layerclock._runtime.streams import SharedStream


def test_on_a_fake_gpu(tmp_path):
    if not (torch.version.cuda or "").startswith("13."):
        pytest.skip("the stand-in is written for PyTorch's CUDA 13 builds")
    nvidia, triton = (
        find_spec(name).submodule_search_locations[0] for name in ("nvidia", "triton")
    )
    # The runtime's headers include the compiler's, which only Triton brings along.
    includes = [Path(nvidia, "cu13/include"), Path(triton, "backends/nvidia/include")]
    environment = fake_gpu.build(tmp_path, "pytorch", includes)
    fake_gpu.run_checks("pytorch", environment | {"DISABLE_ADDMM_CUDA_LT": "1"})


def test_without_a_driver_steps_on_a_gpu_are_left_out_and_not_timed_on_the_host(monkeypatch):
    monkeypatch.setattr(gpus, "gpu_of", lambda _: 0)
    monkeypatch.setattr(gpus, "current_stream", lambda _: SharedStream(_core.UNREACHABLE_STREAM))
    model = layerclock.instrument(nn.Sequential(nn.Linear(2, 2)))
    model(torch.ones(1, 2))
    with pytest.raises(layerclock.LayerclockError, match="CUDA driver reported an error"):
        layerclock.report(model)
