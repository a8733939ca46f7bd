"""TensorFlow on the stand-in for CUDA, and on a machine without a GPU."""

from pathlib import Path

import fake_gpu
import pytest
import tensorflow as tf
from support import fit, nested_model

import layerclock

LIBRARIES = "cudart.12 cublas.12 cublasLt.12 cudnn.9 cufft.11 cusolver.11 cusparse.12 nvidia-ml.1"
# Every matrix product is to reach cuBLAS, untuned and outside CUDA graphs.
XLA_FLAGS = (
    "--xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false "
    "--xla_gpu_gemm_rewrite_size_threshold=0 --xla_gpu_enable_command_buffer="
)


@pytest.fixture(scope="module")
def fake_cuda(tmp_path_factory):
    if not tf.sysconfig.get_build_info()["is_cuda_build"]:
        pytest.skip("this TensorFlow has no GPU support")
    folder = tmp_path_factory.mktemp("fake_cuda")
    headers = Path(tf.sysconfig.get_include(), "third_party/gpus/cuda/include")
    environment = fake_gpu.build(folder, "tensorflow", [headers])
    for library in LIBRARIES.split():
        (folder / f"lib{library.replace('.', '.so.')}").symlink_to("libcuda.so.1")
    return environment | {"XLA_FLAGS": XLA_FLAGS}


@pytest.mark.parametrize("checks", ["events", "tensorflow", "command_buffers"])
def test_on_a_fake_gpu(fake_cuda, checks):
    fake_gpu.run_checks(checks, fake_cuda)


def test_without_a_gpu_there_are_no_host_figures(execution):
    model = layerclock.instrument(nested_model(execution))
    fit(model)
    profile = layerclock.report(model)
    assert (profile.device, profile.clock, profile.step_host) == ("CPU", "steady_clock", None)
    assert {(row.clock, row.forward_host, row.backward_host) for row in profile} == {
        ("steady_clock", None, None)
    }
    assert "Host" not in str(profile)
