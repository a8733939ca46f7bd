"""Artefacts hold nothing of layerclock, and `remove` or dropping a model leaves nothing behind."""

import copy
import gc
import pickle
import re
import subprocess
import sys
import weakref
import zipfile

import keras
import numpy as np
import pytest
import tensorflow as tf
from ordering import last_call
from support import X, Y, fit, nested_model
from tensorflow.python.eager import context, execute, record

import layerclock
from layerclock import _core
from layerclock._frameworks.tensorflow.session import sessions

LOAD_WITHOUT_LAYERCLOCK = """
import pickle, sys
sys.modules["layerclock"] = None
import keras, numpy as np, tensorflow as tf
x, expected = np.load("x.npy"), np.load("y.npy")
lite = tf.lite.Interpreter("model.tflite")
lite.resize_tensor_input(0, x.shape)
lite.allocate_tensors()
lite.set_tensor(0, x)
lite.invoke()
exported, module = tf.saved_model.load("exported"), tf.saved_model.load("module")
for actual in (
    keras.saving.load_model("model.keras")(x),
    pickle.load(open("model.pickle", "rb"))(x),
    exported.serve(x),
    module.run(x),
    lite.get_tensor(lite.get_output_details()[0]["index"]),
):
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-6)
"""


@pytest.mark.filterwarnings("ignore")
def test_artefacts_load_where_layerclock_is_not_installed(tmp_path):
    model = layerclock.instrument(nested_model())
    fit(model)
    module = tf.Module()
    module.weights = [weight.value for weight in model.weights]
    module.run = tf.function(lambda x: model(x), input_signature=[tf.TensorSpec((None, 4))])
    np.save(tmp_path / "x.npy", X)
    np.save(tmp_path / "y.npy", module.run(X))  # so that this function has run with markers

    model.save(tmp_path / "model.keras")
    model.export(str(tmp_path / "exported"), verbose=False)
    tf.saved_model.save(module, str(tmp_path / "module"), module.run.get_concrete_function())
    (tmp_path / "model.pickle").write_bytes(pickle.dumps(model))
    lite = tf.lite.TFLiteConverter.from_keras_model(model).convert()
    (tmp_path / "model.tflite").write_bytes(lite)

    with zipfile.ZipFile(tmp_path / "model.keras") as archive:
        archive.extractall(tmp_path / "unzipped")
    for file in filter(lambda path: path.is_file(), tmp_path.rglob("*")):
        assert b"layerclock" not in file.read_bytes().lower(), file
    subprocess.run([sys.executable, "-c", LOAD_WITHOUT_LAYERCLOCK], cwd=tmp_path, check=True)
    assert layerclock.report(model).step.count == 3


class Marked(keras.Model):
    def __init__(self):
        super().__init__()
        self.dense = keras.layers.Dense(1)

    def call(self, x):
        return tf.tanh(layerclock.mark(self.dense(layerclock.mark(x, "stage_1")), "stage_2"))


@pytest.mark.filterwarnings("ignore")
def test_marks_leave_nothing_in_what_is_exported(tmp_path):
    model = layerclock.instrument(Marked())
    model.compile("sgd", "mse")
    fit(model)

    @tf.function(input_signature=[tf.TensorSpec((None, 4))])
    def with_gradient(x):
        y = model(x)
        return y, tf.gradients(y, x)[0]

    expected, traced = with_gradient(X), with_gradient.get_concrete_function()
    module = tf.Module()
    module.weights, module.run = [weight.value for weight in model.weights], traced
    tf.saved_model.save(module, str(tmp_path / "module"))
    model.export(str(tmp_path / "exported"), verbose=False)
    lite = tf.lite.TFLiteConverter.from_concrete_functions([traced], module).convert()
    (tmp_path / "model.tflite").write_bytes(lite)

    for file in filter(lambda path: path.is_file(), tmp_path.rglob("*")):
        assert not re.search(b"(?i)layerclock|stage_", file.read_bytes()), file
    actual = tf.saved_model.load(str(tmp_path / "module")).run(X)
    for got, wanted in zip(actual, expected, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("duplicate", [keras.models.clone_model, copy.deepcopy])
def test_a_copy_is_not_instrumented(duplicate):
    model = layerclock.instrument(nested_model())
    other = duplicate(model)
    start = _core.position()
    other.predict(X, verbose=0)
    assert _core.position() == start
    with pytest.raises(layerclock.LayerclockError, match="is not instrumented"):
        layerclock.report(other)


def framework_state():
    owners = [keras.Layer, keras.Operation, keras.callbacks.CallbackList, execute, record]
    owners += [keras.metrics.Mean, *keras.Model.__mro__, *keras.optimizers.SGD.__mro__]
    return [dict(vars(owner)) for owner in owners], list(context.context().op_callbacks)


def test_remove_leaves_no_trace(execution):
    model = nested_model(execution)
    fit(model)
    model.predict(X, verbose=0)
    parts = [model, *model.layers]
    before = framework_state(), [set(vars(part)) for part in parts], model.train_function

    fit(layerclock.instrument(model))
    model.predict(X, verbose=0)
    layerclock.remove(model)
    layerclock.remove(model)

    start = _core.position()
    fit(model)
    model.predict(X, verbose=0)
    assert _core.position() == start
    assert (framework_state(), [set(vars(part)) for part in parts], model.train_function) == before


def test_remove_unmarks_a_function_of_the_users_and_frees_its_marked_copy():
    model, other = layerclock.instrument(nested_model()), layerclock.instrument(nested_model())
    step = tf.function(model)
    marked, _ = last_call(lambda: step(X))
    layerclock.remove(model)
    original, _ = last_call(lambda: step(X))
    gc.collect()
    assert original == step.get_concrete_function(X).name.decode() != marked
    assert not context.context().has_function(marked)
    layerclock.remove(other)


def test_recompiling_while_instrumented_survives_remove():
    model = nested_model()
    fit(model)
    layerclock.instrument(model).compile(keras.optimizers.SGD(0.0), "mse")
    fit(model)
    layerclock.remove(model)
    weights = model.get_weights()
    fit(model)
    np.testing.assert_equal(model.get_weights(), weights)


def test_a_step_function_of_the_users_is_left_in_place():
    model = nested_model()
    own = model.train_function = lambda iterator: {"loss": 0.0}
    layerclock.remove(layerclock.instrument(model))
    assert model.train_function is own


def test_a_dropped_model_is_freed(execution):
    before = framework_state()
    model = layerclock.instrument(nested_model(execution))
    model.train_on_batch(X, Y)
    profile = layerclock.report(model)
    references = [weakref.ref(each) for each in (model, model.weights[0], sessions[id(model)])]
    del model
    for _ in range(3):
        gc.collect()
    assert [reference() for reference in references] == [None] * 3
    assert framework_state() == before
    assert "first" in str(profile)


def test_importing_layerclock_loads_no_framework():
    code = (
        "import sys, layerclock\n"
        "with layerclock.step(), layerclock.region('r'): pass\n"
        "assert not {'tensorflow', 'keras', 'rich'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
