import gc
import logging
import os

import pytest

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ["CUDA_VISIBLE_DEVICES"] = ""

import keras
import tensorflow as tf

import layerclock
from layerclock._tensorflow.session import sessions

tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)
gc.freeze()  # so that each collection need not walk all of TensorFlow's modules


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
    keras.backend.clear_session(free_memory=False)
    yield messages
    logging.getLogger("layerclock").removeHandler(handler)
    unexpected = list(messages)
    for session in list(sessions.values()):
        layerclock.remove(session.tree.root.layer())
    assert unexpected == []
