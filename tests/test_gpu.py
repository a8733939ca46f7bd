"""Run the checks in `on_fake_gpu/`, in a process whose CUDA libraries are the ones in `fake_cuda/`.

TensorFlow finds two GPUs there. It places, compiles and launches as it would on real ones.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import tensorflow as tf
from support import fit, nested_model

import layerclock
from layerclock import _core
from layerclock._results.sites import Fault

TESTS = Path(__file__).parent
LIBRARIES = "cudart.12 cublas.12 cublasLt.12 cudnn.9 cufft.11 cusolver.11 cusparse.12 nvidia-ml.1"
# Every matrix product is to reach cuBLAS, untuned and outside CUDA graphs.
XLA_FLAGS = (
    "--xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false "
    "--xla_gpu_gemm_rewrite_size_threshold=0 --xla_gpu_enable_command_buffer="
)


def build_fake_cuda(folder):
    """Return the environment in which a process loads it."""
    headers = Path(tf.sysconfig.get_include(), "third_party/gpus/cuda/include")
    flags = ["-std=c++17", "-shared", "-fPIC", "-Wl,-Bsymbolic,-soname,libcuda.so.1"]
    sources = sorted(TESTS.glob("fake_cuda/*.cc"))
    compiler = os.environ.get("CXX", "c++")
    output = folder / "libcuda.so.1"
    subprocess.run([compiler, *flags, "-isystem", headers, *sources, "-o", output], check=True)
    for library in LIBRARIES.split():
        (folder / f"lib{library.replace('.', '.so.')}").symlink_to(output)
    search = [str(folder), *filter(None, [os.environ.get("LD_LIBRARY_PATH")])]
    return os.environ | {
        "FAKE_CUDA": "1",
        "LD_LIBRARY_PATH": ":".join(search),
        "XLA_FLAGS": XLA_FLAGS,
    }


@pytest.fixture(scope="module")
def fake_cuda(tmp_path_factory):
    if not tf.sysconfig.get_build_info()["is_cuda_build"]:
        pytest.skip("this TensorFlow has no GPU support")
    return build_fake_cuda(tmp_path_factory.mktemp("fake_cuda"))


@pytest.mark.parametrize("path", sorted(TESTS.glob("on_fake_gpu/check_*.py")), ids=lambda p: p.stem)
def test_on_a_fake_gpu(fake_cuda, path):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", path]
    result = subprocess.run(command, env=fake_cuda, capture_output=True, text=True, timeout=400)
    assert result.returncode == 0, result.stdout + result.stderr[-3000:]


def test_without_a_driver_a_marker_on_a_stream_fails_quietly():
    start = _core.position()
    _core.write([0, 0, 0], 1, _core.stream_number(0))
    assert _core.harvest(start)[0]["fault"].tolist() == [Fault.DRIVER_ERROR]


def test_without_a_gpu_there_are_no_host_figures(execution):
    model = layerclock.instrument(nested_model(execution))
    fit(model)
    profile = layerclock.report(model)
    assert (profile.device, profile.clock, profile.step_host) == ("CPU", "steady_clock", None)
    assert {(row.clock, row.forward_host, row.backward_host) for row in profile} == {
        ("steady_clock", None, None)
    }
    assert "Host" not in str(profile)
