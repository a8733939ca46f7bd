"""What all tests share. Those in `frameworks/` are left out where their library is missing."""

import ctypes
import gc
import logging
import os
import subprocess
import sys
import tempfile
from importlib.util import find_spec

import pytest
from keras_backend import BACKEND, is_installed
from made_up import ROOFLINE

import layerclock
from layerclock._frameworks.keras.session import KerasSession
from layerclock._runtime.registry import Registry

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "2")

# TensorFlow and fastai put everything on a GPU that they see, so only tests marked `gpu` see one.
_HIDES_GPUS = "LAYERCLOCK_TEST_GPU" not in os.environ
_WITH_GPUS = os.environ | {"LAYERCLOCK_TEST_GPU": "1"}
if _HIDES_GPUS:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""

HAS_TENSORFLOW = find_spec("tensorflow") is not None
_NEEDS = {
    "keras": "keras:tensorflow",
    "keras_backends": f"keras:{BACKEND}",
    "tensorflow": "keras:tensorflow",
    "jax": "flax",
    "jax/test_keras_on_jax.py": "keras:jax",
    "torch": "torch",
    "torch/test_keras.py": "keras:torch",
    "concrete": "concrete",
}
collect_ignore = [f"frameworks/{name}" for name, need in _NEEDS.items() if not is_installed(need)]

if BACKEND:
    import keras

if find_spec("torch"):
    from layerclock._frameworks.torch import node_observer

    node_observer.load()  # in a first run this compiles it, with a message

if find_spec("jax"):
    import jax

    from layerclock._frameworks.jax import handlers

    # Each `instrument` has JAX forget its executables, so keep the small ones that tests share.
    _cache = tempfile.TemporaryDirectory()
    jax.config.update("jax_compilation_cache_dir", _cache.name)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.config.update("jax_disable_most_optimizations", True)  # those of LLVM, which are slow
    handlers.load()  # in a first run this compiles them, with a message

if HAS_TENSORFLOW:
    import tensorflow as tf

    from layerclock._frameworks.tensorflow.op import op_library

    tf.config.set_logical_device_configuration(
        tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
    )
    layerclock._frameworks.dispatch.TENSORFLOW.load()
    op_library.load()  # in a first run this compiles it, with a message
    gc.freeze()  # so that each collection need not walk all of TensorFlow's modules


def pytest_collection_modifyitems(items):
    """One test takes minutes. Started late, it would leave the other worker idle."""
    items.sort(key=lambda item: item.name != "test_on_a_fake_gpu[tensorflow]")


def pytest_pyfunc_call(pyfuncitem):
    """Run a test marked `gpu` in a process of its own, which sees the GPUs."""
    if not (_HIDES_GPUS and pyfuncitem.get_closest_marker("gpu")):
        return None
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        pytest.skip("there is no CUDA driver")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", pyfuncitem.nodeid]
    root = pyfuncitem.config.rootpath
    result = subprocess.run(command, cwd=root, env=_WITH_GPUS, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr[-3000:]
    if "1 skipped" in result.stdout:
        pytest.skip("the framework sees no GPU")
    return True


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """The run on the CPU keeps a test in working order for machines that have a GPU."""
    return request.param


@pytest.fixture(params=["eager", "graph", "xla"])
def execution(request):
    return request.param


@pytest.fixture(params=["graph", "xla"])
def compiled(request):
    return request.param


@pytest.fixture(autouse=True)
def made_up_roofline(monkeypatch):
    monkeypatch.setattr("layerclock._runtime.session.roofline_of", lambda *_: ROOFLINE)


@pytest.fixture(autouse=True)
def complaints():
    """What layerclock logged. A test fails if it leaves any there, so no fault can hide."""
    messages = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("layerclock").addHandler(handler)
    if BACKEND:
        keras.backend.clear_session(free_memory=False)
    yield messages
    logging.getLogger("layerclock").removeHandler(handler)
    unexpected = list(messages)
    for registry, session in [(x, each) for x in Registry.instances for each in x.values()]:
        if getattr(session, "outline", None):
            registry.remove(id(session.outline))
        elif isinstance(session, KerasSession):
            layerclock.remove(session.model())
    assert unexpected == []
