"""What all tests share. Those here need TensorFlow, and those in a subfolder its own library."""

import gc
import logging
import os
from importlib.util import find_spec
from pathlib import Path

import pytest

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ["CUDA_VISIBLE_DEVICES"] = ""

import layerclock

HAS_TENSORFLOW = find_spec("tensorflow") is not None
_NEEDS = {"pytorch": "torch", "concrete_ml": "concrete"}
collect_ignore = [folder for folder, library in _NEEDS.items() if find_spec(library) is None]

if HAS_TENSORFLOW:
    import keras
    import tensorflow as tf

    from layerclock._tensorflow.session import sessions

    tf.config.set_logical_device_configuration(
        tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
    )
    layerclock._adapters.tensorflow_adapter()
    layerclock._tensorflow.op_library.load()  # in a first run this compiles it, with a message
    gc.freeze()  # so that each collection need not walk all of TensorFlow's modules
else:
    collect_ignore += [path.name for path in Path(__file__).parent.glob("test_*.py")]


@pytest.fixture(params=["eager", "graph", "xla"])
def execution(request):
    return request.param


@pytest.fixture(params=["graph", "xla"])
def compiled(request):
    return request.param


@pytest.fixture(autouse=True)
def complaints():
    """What layerclock logged. A test fails if it leaves any there, so no fault can hide."""
    messages = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("layerclock").addHandler(handler)
    if HAS_TENSORFLOW:
        keras.backend.clear_session(free_memory=False)
    yield messages
    logging.getLogger("layerclock").removeHandler(handler)
    unexpected = list(messages)
    for session in list(sessions.values()) if HAS_TENSORFLOW else ():
        layerclock.remove(session.tree.root.layer())
    assert unexpected == []
