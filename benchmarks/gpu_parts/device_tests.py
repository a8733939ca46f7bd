"""The tests marked `gpu`. A rehearsal runs the same tests with the CPU as their device."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from gpu_parts.check import Check

ROOT = Path(__file__).parents[2]


def run_pytorch(check: Check) -> None:
    from gpu_parts import torch_models

    torch_models.device_for(check)
    _run(check, "tests/frameworks/torch/test_torch_device.py")


def run_tensorflow(check: Check) -> None:
    from gpu_parts import tensorflow_planted

    tensorflow_planted.find_gpu(check)
    _run(check, "tests/frameworks/tensorflow/test_device.py")


def _run(check: Check, path: str) -> None:
    if not find_spec("pytest"):
        check.save(path, {}, "pytest is not installed")
        return
    marks = "not gpu" if check.rehearse else "gpu"
    options = ["-q", "--tb=short", "-p", "no:cacheprovider", "-m", marks]
    command = [sys.executable, "-m", "pytest", *options, path]
    environment = os.environ | {"LAYERCLOCK_TEST_GPU": "1"}  # one process for all of them
    status = subprocess.run(command, cwd=ROOT, env=environment).returncode
    check.save(path, {"status": status}, "some tests failed" if status else None)
