"""`layerclock.ops` on real models: which ops it lists where, and what it leaves as it was."""

import random

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from support import COMPILE, X, Y, fit, nested_model, same_as_twin, steps

import layerclock
from layerclock._frameworks.tensorflow.session import sessions

WIDE = np.random.default_rng(0).normal(size=(512, 512)).astype("float32")


class Signed(keras.Layer):
    """Each pass has an op that nothing else has. The names in a custom gradient show no layer."""

    def __init__(self, forward, backward, name):
        super().__init__(name=name)
        self.functions, self.scale = (forward, backward), self.add_weight((), "ones")

    def call(self, x):
        forward, backward = self.functions

        @tf.custom_gradient
        def signed(x):
            return forward(x), backward

        return signed(x * self.scale)


def kinds(found):
    """On some CPUs, oneDNN's ops take the place of TensorFlow's own."""
    return {kind.removeprefix("_Mkl") for op in found.ops for kind in (op.type, *op.holds)}


def test_each_op_is_listed_under_its_own_layer_and_pass(execution):
    block = keras.Sequential([Signed(tf.tanh, tf.exp, "inner")], name="block")
    model = keras.Sequential([Signed(tf.sin, tf.cos, "first"), block])
    model.compile("sgd", "mse", **COMPILE[execution])
    found = layerclock.ops(model, WIDE, WIDE)
    signatures = {"Sin", "Cos", "Tanh", "Exp"}
    passes = [
        each for name in ("first", "inner") for each in (found[name].forward, found[name].backward)
    ]
    assert [kinds(each) & signatures for each in passes] == [{"Sin"}, {"Cos"}, {"Tanh"}, {"Exp"}]
    assert [layer.path for layer in found] == ["first", "block", "block/inner"]
    assert found.profile.execution == execution
    assert all(0 < each.coverage <= 1 for each in passes)
    assert "block/inner, backward" in str(found.table())


def test_ops_of_one_type_are_counted():
    class Strips(keras.Layer):
        def call(self, x):
            return tf.stack([x[i * 100 : i * 100 + 100] for i in range(5)])

    model = keras.Sequential([layers.Dense(512), Strips(name="strips")])
    found = layerclock.ops(model, WIDE, layer="strips")
    (op,) = (op for op in found["strips"].backward.ops if op.type == "StridedSliceGrad")
    assert (op.calls, len(op.names), op.time.count) == (5, 5, 7)
    assert "stand-in" in str(found)


def test_the_ops_in_a_loop_are_listed(compiled):
    model = keras.Sequential([layers.SimpleRNN(256, name="rnn")])
    found = layerclock.ops(model, WIDE.reshape(256, 4, 256), execution=compiled)
    assert "Tanh" in kinds(found["rnn"].forward)
    assert "TanhGrad" in kinds(found["rnn"].backward)


def test_layer_takes_a_name_a_path_or_the_layer():
    model = nested_model()
    for layer in ("block", model.get_layer("block")):
        found = layerclock.ops(model, X, Y, layer)
        assert [each.path for each in found] == ["block", "block/inner", "block/last"]
    with pytest.raises(layerclock.UnknownNameError, match="lies outside"):
        found["head"]
    with pytest.raises(layerclock.UnknownNameError, match="nearest are 'block/inner'"):
        layerclock.ops(model, X, Y, "iner")
    with pytest.raises(layerclock.UnknownNameError, match="not a layer of this model"):
        layerclock.ops(model, X, Y, layers.Dense(1))
    assert not sessions


def test_inference_has_no_backward_pass_and_no_dropout():
    model = keras.Sequential([layers.Dropout(0.5, name="drop"), layers.Dense(512, name="head")])
    found = layerclock.ops(model, WIDE, training=False)
    assert found["head"].backward is None
    assert not (found["drop"].forward and found["drop"].forward.ops)


class Noisy(keras.Layer):
    def __init__(self):
        super().__init__()
        self.generator = tf.random.Generator.from_seed(1)

    def call(self, x):
        self.add_loss(keras.ops.mean(x**2))
        return x + self.generator.normal(tf.shape(x)) + tf.random.normal(tf.shape(x))


class OwnStep(keras.Sequential):
    def train_step(self, data):
        return super().train_step(data)


@pytest.mark.parametrize("kind", [keras.Sequential, OwnStep])
@pytest.mark.parametrize("execution", ["eager", "graph"])
def test_training_goes_on_as_if_ops_had_not_run(kind, execution):
    def run(prepare):
        stack = [layers.Dense(4), layers.BatchNormalization(), layers.Dropout(0.5), Noisy()]
        model = kind([keras.Input((4,)), *stack, layers.Dense(1)])
        model.compile("adam", "mse", metrics=["mae"], **COMPILE[execution])
        if execution == "eager":  # where TensorFlow keeps a stream inside a kernel that all share
            stack[-1].call = lambda x: x + stack[-1].generator.normal(tf.shape(x))
        results = []
        for _ in range(2):
            if probing:
                layerclock.ops(model, X, Y)
            results.append(model.train_on_batch(X, Y))
        probing.append(True)
        draws = [random.random(), np.random.rand(), tf.random.normal(())]
        return [results, model.get_weights(), [v.numpy() for v in model.optimizer.variables], draws]

    probing = []
    same_as_twin(run, exact=True)


def test_the_optimizer_is_not_built_and_no_loss_is_left_behind():
    model = keras.Sequential([keras.Input((4,)), Noisy(), layers.Dense(1)])
    model.compile("adam", "mse")
    layerclock.ops(model, X, Y)
    assert not model.optimizer.built
    assert model.losses == []


def test_a_recording_notices_nothing():
    model = layerclock.instrument(nested_model(), depth=1)
    part = layerclock.instrument(model.get_layer("block"))
    asking = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: layerclock.ops(model, X, Y))
    fit(model, epochs=2, callbacks=[asking])
    for profile in map(layerclock.report, (model, part)):
        assert (steps(profile), profile.warmup, profile.notes) == (8, 1, ())


def test_a_module():
    class Net(tf.Module):
        def __init__(self):
            super().__init__()
            self.head = layers.Dense(512, name="head")

        def __call__(self, x):
            return self.head(x)

    assert "MatMul" in kinds(layerclock.ops(Net(), WIDE)["head"].backward)


def test_misuse(tmp_path):
    model = nested_model()
    with pytest.raises(TypeError, match="one batch"):
        layerclock.ops(model, tf.data.Dataset.from_tensors(X))
    with pytest.raises(ValueError, match="'eager', 'graph' or 'xla'"):
        layerclock.ops(model, X, execution="jit")
    with pytest.raises(layerclock.LayerclockError, match=r"outside any tf\.function"):
        tf.function(lambda: layerclock.ops(model, X), autograph=False)()
    with tf.profiler.experimental.Profile(str(tmp_path)):  # noqa: SIM117
        with pytest.raises(layerclock.LayerclockError, match="already recording"):
            layerclock.ops(model, X, Y)
    with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
        mirrored = nested_model()
    with pytest.raises(layerclock.LayerclockError, match="one replica"):
        layerclock.ops(mirrored, X, Y)
    assert not sessions


def test_the_copy_of_an_embeddings_table_is_listed_under_that_layer():
    stack = [layers.Lambda(lambda x: x + 1), layers.Embedding(20_000, 128, name="embedding")]
    model = keras.Sequential([keras.Input((5,), dtype="int32"), *stack])
    model.compile("rmsprop", "mse", jit_compile=False)
    x, y = np.ones((2, 5), "int32"), np.zeros((2, 5, 128), "float32")
    model.train_on_batch(x, y)
    found = layerclock.ops(model, x, y)["embedding"].forward
    assert "ReadVariableOp" in [op.type for op in found.ops]


def test_running_a_part_alone_adds_no_step_to_its_model():
    model = layerclock.instrument(nested_model())
    layerclock.ops(model.get_layer("block"), X)
    with pytest.raises(layerclock.LayerclockError, match="No step"):
        layerclock.report(model)
