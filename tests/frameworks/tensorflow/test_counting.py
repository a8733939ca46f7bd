"""`costs=True` on TensorFlow: FLOPs against the textbook, memory, and what cannot be counted."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from support import COMPILE, X, Y, fit, nested_model, same_as_twin
from tensorflow.python import pywrap_tfe

import layerclock
from layerclock._frameworks.tensorflow.costs import formulas, graphs
from layerclock._frameworks.tensorflow.costs.operands import Operand

PRODUCT = 2 * 8 * 4 * 4  # of Dense(4) on X
BATCH = X.nbytes


def open_step(model, shape, execution="graph"):
    """A training step whose trace does not know the size of the batch."""

    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            loss = tf.reduce_sum(model(x, training=True) ** 2)
        return tape.gradient(loss, [x, *model.trainable_variables])

    if execution == "eager":
        return step
    signature = [tf.TensorSpec([None, *shape[1:]])]
    return tf.function(step, signature, jit_compile=execution == "xla", autograph=False)


def counted(stack, x=X, execution="graph"):
    model = keras.Sequential([keras.Input(x.shape[1:]), *stack])
    step = open_step(layerclock.instrument(model, costs=True), x.shape, execution)
    for _ in range(2):
        step(tf.constant(x))
    return layerclock.report(model)


class Calls(keras.Layer):
    def __init__(self, function, name):
        super().__init__(name=name, autocast=False)
        self.function, self.kernel = function, self.add_weight((4, 4))

    def compute_output_shape(self, shape):
        return shape

    def call(self, x):
        return self.function(x, tf.convert_to_tensor(self.kernel))


class SelfAttention(layers.MultiHeadAttention):
    def build(self, shape):
        super().build(shape, shape)

    def compute_output_shape(self, shape):
        return shape

    def compute_output_spec(self, x):
        return keras.KerasTensor(x.shape)

    def call(self, x):
        return super().call(x, x)


@pytest.mark.parametrize("execution", ["eager", "graph"])
def test_flops_are_those_of_the_textbook(execution):
    n, pixels, tokens = 3, 16, 8
    textbook = {
        layers.Conv2D(6, 3, padding="same"): n * pixels * 6 * 9 * 2,
        layers.DepthwiseConv2D(3, padding="same", depth_multiplier=2): n * pixels * 12 * 9,
        layers.MaxPooling2D(): 0,
        layers.Conv2DTranspose(2, 3, 2, padding="same"): n * 4 * 12 * 2 * 9,
        layers.Reshape((tokens, 4)): 0,
        layers.EinsumDense("...a,ab->...b", 6): n * tokens * 4 * 6,
        SelfAttention(2, 5): n * tokens * (4 * 6 * 10 + 2 * tokens * 10),
        layers.LSTM(3): n * tokens * 4 * 3 * (6 + 3),
    }
    profile = counted(textbook, np.ones((n, 4, 4, 2), "float32"), execution)
    for layer, multiply_adds in textbook.items():
        row = profile[layer.name]
        assert row.forward_flops == 2 * multiply_adds, row.path
        # An eager RNN takes no gradient for its first state.
        assert row.backward_flops == pytest.approx(4 * multiply_adds, rel=0.025), row.path


def test_groups_and_cudnn_have_formulas():
    def flops(op, inputs, output, **attrs):
        operands = [Operand.new(tf.float32, shape) for shape in (*inputs, output)]
        return formulas.flops_of(op, operands[:-1], operands[-1:], attrs)

    images, two_groups = (5, 7, 7, 8), (3, 3, 4, 8)
    assert flops("Conv2D", [images, two_groups], images) == 2 * 5 * 49 * 8 * 9 * 4
    assert flops("Conv2D", [images, two_groups], None) is None
    gru, inputs = {"rnn_mode": b"gru", "time_major": False}, [(5, 7, 6), (5, 1, 3)]
    assert flops("CudnnRNNV3", inputs, (5, 7, 3), **gru) == 2 * 5 * 7 * 3 * 3 * (6 + 3)
    assert flops("CudnnRNNBackpropV3", inputs, (5, 7, 6), **gru) == 4 * 5 * 7 * 3 * 3 * (6 + 3)


def test_fit_is_counted_and_changes_nothing(execution):
    def run(prepare):
        stack = [layers.Dense(4, name="first"), layers.Dropout(0.5), layers.Dense(1, name="head")]
        model = keras.Sequential(stack)  # it is built in its first step
        model.compile("adam", "mse", **COMPILE[execution])
        prepare(model, costs=True).fit(X[:6], Y[:6], batch_size=3, epochs=2, verbose=0)
        return model.get_weights(), np.random.get_state()[1], tf.random.uniform(())

    execute = pywrap_tfe.TFE_Py_FastPathExecute
    (model,) = same_as_twin(run)
    assert pywrap_tfe.TFE_Py_FastPathExecute is execute  # steady steps are not watched
    profile = layerclock.report(model)
    assert profile._costs.work.uncounted == ()
    first = profile["first"]
    assert first.forward_flops == first.backward_flops == PRODUCT * 3 // 8
    assert (first._memory.gradients, first._memory.optimizer) == (80, 160)


def test_a_loop_of_steps_counts_as_one_step(complaints):
    model = layerclock.instrument(nested_model(steps_per_execution=2), costs=True)
    fit(model, batch_size=3)
    assert layerclock.report(model)["first"].forward_flops == PRODUCT * 3 // 8

    fit(model, batch_size=5)  # the same trace, which leaves the size open
    assert layerclock.report(model)["first"].forward_flops == PRODUCT * 5 // 8

    def batches(shape):
        spec = tf.TensorSpec((None, 4)), tf.TensorSpec(shape)
        return tf.data.Dataset.from_generator(lambda: [(X, Y)], output_signature=spec).repeat()

    model.evaluate(batches((None, 1)), steps=6, verbose=0)
    assert layerclock.report(model, mode="test")["first"].forward_flops == PRODUCT

    layerclock.instrument(model, costs=True).evaluate(batches((None, None)), steps=8, verbose=0)
    profile = layerclock.report(model)
    assert (profile["first"].forward_flops, profile.step.count) == (None, 6)
    assert "is not counted" in complaints.pop()


def test_what_cannot_be_counted_says_so():
    def repeat(goes_on):
        return lambda x, w: tf.while_loop(goes_on, lambda i, x: (i + 1, x @ w), (0, x))[1]

    functions = {
        "solves": lambda x, w: x @ tf.linalg.inv(w + 9 * tf.eye(4)),
        "until": repeat(lambda i, x: (i < 2) & (tf.reduce_sum(x) < 1e9)),
        "maybe": lambda x, w: tf.cond(tf.reduce_sum(x) > 0, lambda: x @ w, lambda: x),
        "by_batch": repeat(lambda i, x: i < tf.shape(x)[0] - 5),
        "if_large": lambda x, w: tf.cond(tf.shape(x)[0] > 4, lambda: x @ w, lambda: x @ w @ w),
        "some": lambda x, w: x + tf.reduce_sum(tf.boolean_mask(x, x[:, 0] > 0) @ w),
    }
    profile = counted([Calls(function, name) for name, function in functions.items()])
    causes = {"solves": "MatrixInverse", "until": "a loop", "maybe": "a branch", "some": "size"}
    for name, cause in causes.items():
        assert (profile[name].forward_flops, profile[name].efficiency) == (None, None)
        assert cause in profile[name].note
    assert (profile["by_batch"].forward_flops, profile["by_batch"].backward_flops) == (
        3 * PRODUCT,
        6 * PRODUCT,
    )
    assert profile["if_large"].forward_flops == PRODUCT


@pytest.mark.parametrize("execution", ["eager", "graph"])
def test_recomputing_saves_memory_and_costs_flops(execution):
    def twice(x, w):
        return tf.tanh(tf.tanh(x @ w) @ w)

    plain, again = counted(
        [Calls(twice, "plain"), layers.Rescaling(2.0), Calls(tf.recompute_grad(twice), "again")],
        X,
        execution,
    ).layers[::2]
    assert (plain.saved_bytes, again.saved_bytes) == (3 * BATCH, BATCH)
    assert (plain.backward_flops, again.backward_flops) == (4 * PRODUCT, 6 * PRODUCT)


def test_a_tape_around_a_function_counts_both_passes():
    model = layerclock.instrument(nested_model(), costs=True)
    forward = tf.function(model)
    for _ in range(3):
        with layerclock.step():
            with tf.GradientTape() as tape, layerclock.region("twice"):
                loss = tf.reduce_sum(forward(X) + forward(X + 1))
            tape.gradient(loss, model.trainable_weights)
    row = layerclock.report(model)["block/inner"]
    assert (row.forward_flops, row.backward_flops) == (2 * PRODUCT, 4 * PRODUCT)
    assert row.saved_bytes == 2 * 2 * BATCH


def test_a_sparse_gradient_is_as_large_as_its_rows_and_freezing_is_seen():
    model = keras.Sequential([layers.Embedding(100, 4, name="table"), layers.Dense(4, name="head")])
    tokens, labels = np.zeros((8, 3), "int32"), np.zeros((8, 3, 4))
    model.compile("sgd", "mse", jit_compile=False)
    layerclock.instrument(model, costs=True).fit(tokens, labels, epochs=2, verbose=0)
    profile = layerclock.report(model)
    assert (profile["table"].param_bytes, profile["table"]._memory.gradients) == (1600, 3 * BATCH)
    assert profile["table"]._forward_work.bytes == 2 * 3 * BATCH + tokens.nbytes
    assert profile["head"].backward_flops == 6 * PRODUCT

    model.get_layer("table").trainable = False
    model.compile("sgd", "mse", jit_compile=False)
    layerclock.reset(model)
    model.fit(tokens, labels, epochs=2, verbose=0)
    assert layerclock.report(model)["head"].backward_flops == 3 * PRODUCT


def test_a_fault_costs_only_the_count(monkeypatch, complaints):
    monkeypatch.setattr(graphs.Walk, "function", lambda *_: 1 / 0)
    fit(model := layerclock.instrument(nested_model(), costs=True))
    row = layerclock.report(model)["first"]
    assert (row.forward.count, row.forward_flops, row.param_bytes) == (3, None, 80)
    assert "ZeroDivisionError" in complaints.pop()


def test_running_out_of_memory_adds_a_note(execution):
    def greedy(x, w):
        huge = tf.broadcast_to(tf.reduce_sum(x @ w), (2**23, 2**23))  # more than any address space
        return (
            x + tf.cumsum(huge, axis=1)[0, 0]
            if execution != "xla"
            else x + tf.linalg.trace(huge @ huge)
        )

    block = keras.Sequential([Calls(greedy, "greedy")], name="block")
    model = keras.Sequential([keras.Input((4,)), layers.Dense(4, "tanh", name="first"), block])
    model.compile("sgd", "mse", **COMPILE[execution])
    layerclock.instrument(model, costs=True)
    with pytest.raises(tf.errors.ResourceExhaustedError) as raised:
        # XLA does not survive losing the buffers of the variables that it updates.
        model.predict(X, verbose=0) if execution == "xla" else model.fit(X, X, verbose=0)
    (note,) = raised.value.__notes__
    assert ("a compiled step" if execution == "xla" else "forward pass of block/greedy") in note
    assert "first: 80 B weights, 80 B gradients" in note
    assert "memory ran out" not in raised.value.message
