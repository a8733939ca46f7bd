"""An instrumented model computes what its untouched twin does, and is timed all the same."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from support import COMPILE, X, Y, assert_timed, same_as_twin

import layerclock
from layerclock._frameworks.tensorflow.op import compiler_hook

TOKENS = np.array([[3, 5, 2, 0, 0], [7, 1, 0, 0, 0], [4, 4, 9, 8, 6], [1, 2, 3, 4, 0]] * 2, "int32")


class Net(keras.Model):
    """`forward(body, head, x)` says how its two layers are used."""

    def __init__(self, forward):
        super().__init__()
        self.forward = forward
        self.body, self.head = layers.Dense(4, "tanh", name="body"), layers.Dense(1, name="head")
        self.body.build((None, 4))
        self.head.build((None, 4))

    def call(self, x):
        return self.forward(self.body, self.head, x)


def cached_logits():
    bias = keras.initializers.Constant([100.0, 0.0])
    head = layers.Dense(2, "softmax", bias_initializer=bias)
    model = keras.Sequential([layers.Dense(4, name="body"), head])
    return model, X, np.ones(8, "int32"), {"loss": "sparse_categorical_crossentropy"}


def masks():
    tokens = keras.Input((5,), dtype="int32")
    x = layers.Embedding(10, 4, mask_zero=True, name="body")(tokens)
    x = layers.Add()([x, layers.MultiHeadAttention(2, 2)(x, x)])
    x = layers.TimeDistributed(layers.Dense(3))(x)
    x = layers.Bidirectional(layers.GRU(2, return_sequences=True))(x)
    return keras.Model(tokens, layers.Dense(1)(layers.GlobalAveragePooling1D()(x))), TOKENS, Y, {}


def state_and_randomness():
    normalised = layers.SpectralNormalization(layers.Dense(4), name="body")
    stack = [normalised, layers.BatchNormalization(), layers.Dropout(0.5), layers.GaussianNoise(1)]
    return keras.Sequential([keras.Input((4,)), *stack, layers.Dense(1)]), X, Y, {}


def mixed_precision():
    stack = [layers.Dense(4, dtype="mixed_float16", name="body"), layers.Dense(1)]
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(), initial_scale=64.0)
    return keras.Sequential([keras.Input((4,)), *stack]), X, Y, {"optimizer": optimizer}


def lora_and_remat():
    with keras.RematScope("full"):
        recomputed = layers.Activation("tanh")
    body = layers.Dense(4, lora_rank=2, name="body")
    return keras.Sequential([keras.Input((4,)), body, recomputed, layers.Dense(1)]), X, Y, {}


def missing_gradient_under_weight_decay():
    model = Net(lambda body, head, x: body(x)[:, :1] + tf.stop_gradient(head(x)))
    return model, X, Y, {"optimizer": keras.optimizers.AdamW(0.1, weight_decay=0.5)}


def sparse_gradient():
    class Strict(keras.optimizers.SGD):
        def apply(self, grads, trainable_variables=None):
            assert isinstance(grads[0], tf.IndexedSlices)
            return super().apply(grads, trainable_variables)

    tokens, embed = keras.Input((5,), dtype="int32"), layers.Embedding(100, 4, name="body")
    outputs = layers.Dense(1)(layers.Flatten()(embed(tokens) * embed(tokens + 1)))
    return keras.Model(tokens, outputs), TOKENS, Y, {"optimizer": Strict()}


def shape_computed_in_floats():
    fold = layers.Lambda(lambda pair: tf.reshape(pair[0], tf.cast(pair[1], tf.int32)))

    def forward(body, head, x):
        shape = tf.cast(tf.shape(x), tf.float32) * [0.5, 2.0]
        return head(tf.reshape(fold([body(x), shape]), [-1, 4]))

    return Net(forward), X, Y, {}


def shape_from_the_data():
    def forward(body, head, x):
        repeats = tf.cast(tf.reduce_max(tf.abs(x)) > 0, tf.int32) + 1
        return head(tf.reduce_mean(tf.tile(body(x)[None], [repeats, 1, 1]), axis=0))

    return Net(forward), X, Y, {}


def dynamic_dimension():
    def forward(body, head, x):
        some = body(tf.gather_nd(x, tf.where(x[:, 0] > 0)))
        return tf.reduce_sum(head(some)) + x[:, :1]

    return Net(forward), X, Y, {}


def branch():
    def forward(body, head, x):
        return head(tf.cond(tf.reduce_max(x) > 0, lambda: body(x), lambda: x))

    return Net(forward), X, Y, {}


def switch():
    def forward(body, head, x):
        index = tf.cast(tf.reduce_max(x) > 0, tf.int32)
        return head(tf.switch_case(index, [lambda: x, lambda: body(x), lambda: -x]))

    return Net(forward), X, Y, {}


def loop():
    def forward(body, head, x):
        _, x = tf.while_loop(
            lambda i, _: i < 3, lambda i, x: (i + 1, body(x)), (0, x), maximum_iterations=3
        )
        return head(x)

    return Net(forward), X, Y, {}


def gradient_inside_the_model():
    def forward(body, head, x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            energy = body(x)
        return head(tape.gradient(energy, x))

    return Net(forward), X, Y, {}


def compiled_layer():
    class Compiled(layers.Layer):
        def build(self, input_shape):
            self.body = layers.Dense(4, name="body")
            self.body.build(input_shape)

        @tf.function(jit_compile=True)
        def call(self, x):
            return tf.tanh(self.body(x))

    return keras.Sequential([Compiled(), layers.Dense(1)]), X, Y, {}


def dict_and_none_arguments():
    class Pick(layers.Layer):
        def call(self, features, extra=None, scale=1.0):
            return {"sum": scale * (features["a"] + features["b"]), "nothing": extra}

    pick = Pick()
    model = Net(lambda body, head, x: head(pick({"a": body(x["a"]), "b": x["b"]}, None)["sum"]))
    model.pick = pick
    return model, {"a": X, "b": -X}, Y, {}


def ragged_input():
    embed = layers.Embedding(10, 4)
    model = Net(lambda body, head, x: head(body(tf.reduce_sum(embed(x), axis=1))))
    model.embed = embed
    return model, tf.RaggedTensor.from_tensor(TOKENS, padding=0), Y, {}


def sparse_input():
    return Net(lambda body, head, x: head(body(x))), tf.sparse.from_dense(X * (X > 0)), Y, {}


def string_input():
    words = keras.Input((), dtype="string")
    x = layers.TextVectorization(vocabulary=["a", "b"], output_sequence_length=3)(words)
    x = layers.Flatten()(layers.Embedding(4, 2, name="body")(x))
    return keras.Model(words, layers.Dense(1)(x)), tf.constant(["a b", "b c a"] * 4), Y, {}


def seeded_tf_random():
    return Net(lambda body, head, x: head(body(x) + tf.random.normal((4,), seed=3))), X, Y, {}


EVERYWHERE = [
    cached_logits,
    masks,
    state_and_randomness,
    mixed_precision,
    lora_and_remat,
    missing_gradient_under_weight_decay,
    sparse_gradient,
    shape_computed_in_floats,
    shape_from_the_data,
    dynamic_dimension,
    branch,
    switch,
    loop,
    gradient_inside_the_model,
    compiled_layer,
    dict_and_none_arguments,
]
NOT_IN_XLA = [ragged_input, sparse_input, string_input, seeded_tf_random]
CASES = [(case, execution) for case in EVERYWHERE for execution in COMPILE]
CASES += [(case, execution) for case in NOT_IN_XLA for execution in ("eager", "graph")]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("case", "execution"), CASES)
def test_trains_like_its_twin(case, execution):
    def run(prepare):
        model, x, y, options = case()
        model.compile(**{"optimizer": "sgd", "loss": "mse", **options, **COMPILE[execution]})
        prepare(model)
        return [model.train_on_batch(x, y) for _ in range(3)], model.get_weights()

    is_fused = execution == "xla" and compiler_hook.is_available()
    (model,) = same_as_twin(run, exact=execution == "eager" or is_fused)
    profile = layerclock.report(model)
    assert profile.fused or not is_fused
    assert_timed(profile, "body")
    assert profile.step.count == 2
    if case is not compiled_layer:
        assert profile.execution == execution


@pytest.mark.parametrize("function", [lambda f: f, tf.function], ids=["eager", "graph"])
def test_jacobians_and_forward_mode(function, complaints):
    def run(prepare):
        model = prepare(Net(lambda body, head, x: head(body(x))))

        @function
        def derivatives(x):
            with tf.autodiff.ForwardAccumulator(x, tf.ones_like(x)) as accumulator:
                with tf.GradientTape(persistent=True) as tape:
                    tape.watch(x)
                    y = model(x)
                gradient = tape.gradient(y, x)
            per_example = tf.vectorized_map(lambda row: model(row[None]), x)
            return accumulator.jvp([y, gradient]), tape.batch_jacobian(y, x), per_example

        return derivatives(tf.constant(X))

    same_as_twin(run)
    assert "vectorized_map" in complaints.pop()


def test_autograph_still_converts_what_it_did():
    class Gate(tf.Module):
        def __call__(self, x):
            if tf.reduce_sum(x) > 0:
                x = -x
            return x

    model = layerclock.instrument(Gate())
    assert tf.function(lambda x: model(x))(tf.ones(2)).numpy().tolist() == [-1, -1]
    assert layerclock.report(model).execution == "graph"


def test_restarting_a_seeded_stream_is_announced(complaints):
    model, x, y, _ = seeded_tf_random()
    model.compile("sgd", "mse", jit_compile=False)
    model.train_on_batch(x, y)
    layerclock.instrument(model).train_on_batch(x, y)
    assert "seeded tf.random ops" in complaints.pop()
    assert any("seeded tf.random ops" in note for note in layerclock.report(model).notes)


def test_numpy_random_state_is_left_alone():
    model, x, y, _ = branch()
    model.compile("sgd", "mse")
    layerclock.instrument(model).train_on_batch(x, y)
    before = np.random.get_state()[1].copy(), np.random.get_state()[2]
    layerclock.report(model)
    np.testing.assert_equal(np.random.get_state()[1:3], before)
