"""TensorFlow on the stand-in for CUDA, and on a machine without a GPU."""

from pathlib import Path

import fake_gpu
import pytest
import tensorflow as tf
from support import fit, nested_model

import layerclock


@pytest.fixture(scope="module")
def fake_cuda(tmp_path_factory):
    if not tf.sysconfig.get_build_info()["is_cuda_build"]:
        pytest.skip("this TensorFlow has no GPU support")
    folder = tmp_path_factory.mktemp("fake_cuda")
    headers = Path(tf.sysconfig.get_include(), "third_party/gpus/cuda/include")
    return fake_gpu.build_for_xla(folder, [headers])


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
