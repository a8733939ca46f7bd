"""JAX's own CUDA plugin on the stand-in for CUDA."""

import os
from pathlib import Path

import fake_gpu
import pytest

PLUGIN = os.environ.get("LAYERCLOCK_TEST_JAX_PLUGIN")


@pytest.mark.skipif(not PLUGIN, reason="the case `jax` of tests/install/run provides the plugin")
def test_on_a_fake_gpu(tmp_path):
    nvidia = Path(PLUGIN, "nvidia")
    includes = [nvidia / "cuda_runtime/include", nvidia / "cuda_nvcc/include"]
    environment = fake_gpu.build_for_xla(tmp_path, includes) | {
        "PYTHONPATH": PLUGIN,
        "JAX_PLATFORMS": "cuda,cpu",
        "JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }
    fake_gpu.run_checks("jax", environment)
