"""Training loops that the user wrote."""

import contextlib
import threading

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from support import (
    COMPILE,
    NESTED_PATHS,
    X,
    Y,
    as_step,
    assert_timed,
    fit,
    nested_model,
    paths,
    same_as_twin,
    steps,
)

import layerclock
from layerclock import _core
from layerclock._analysis.collector import collector


def mse(prediction):
    return tf.reduce_mean((prediction - Y) ** 2)


def descend(weights, gradients):
    for weight, gradient in zip(weights, gradients, strict=True):
        weight.assign_sub(0.05 * gradient)


def plain(model):
    return lambda x: mse(model(x))


def behind_inner_function(model):
    inner = tf.function(model)
    return lambda x: mse(inner(x))


def twice_behind_inner_function(model):
    inner = tf.function(model)
    return lambda x: mse(inner(x)) + mse(inner(-x))


def gradient_penalty(model):
    def loss(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            prediction = model(x)
        return mse(prediction) + tf.reduce_sum(tape.gradient(prediction, x) ** 2)

    return loss


def recomputed_block(model):
    block = model.get_layer("block")
    forward = block.call
    block.call = lambda x, **_: tf.recompute_grad(lambda x: forward(x))(x)
    return plain(model)


def recomputed_model(model):
    forward = tf.recompute_grad(lambda x: model(x))
    return lambda x: mse(forward(x))


def inside_cond(model):
    return lambda x: mse(tf.cond(tf.reduce_max(x) > 0, lambda: model(x), lambda: x[:, :1]))


def inside_while_loop(model):
    def body(i, total):
        return i + 1, total + mse(model(X))

    return lambda x: tf.while_loop(lambda i, _: i < 2, body, (0, 0.0), maximum_iterations=2)[1]


@pytest.mark.parametrize(
    ("make_loss", "calls"),
    [
        (plain, 1),
        (behind_inner_function, 1),
        (twice_behind_inner_function, 2),
        (gradient_penalty, 1),
        (recomputed_block, 1),
        (recomputed_model, 1),
        (inside_cond, 1),
        (inside_while_loop, 2),
    ],
)
def test_a_step_is_one_call_with_its_backward_pass(make_loss, calls, execution):
    def run(prepare):
        model = prepare(nested_model())
        loss_of = make_loss(model)

        def step(x):
            with tf.GradientTape() as tape:
                loss = loss_of(x)
            descend(model.trainable_weights, tape.gradient(loss, model.trainable_weights))

        step = as_step(step, execution)
        for _ in range(3):
            step(tf.constant(X))
        return model.get_weights()

    (model,) = same_as_twin(run, exact=execution == "eager")
    profile = layerclock.report(model)
    assert (profile.mode, steps(profile), profile.notes) == ("train", 3 * calls, ())
    assert_timed(profile, *NESTED_PATHS)
    assert {(row.calls, row.backward.count) for row in profile.layers} == {(1, profile.step.count)}
    with pytest.raises(layerclock.LayerclockError, match="No predict step"):
        layerclock.report(model, "predict")


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("source", [lambda data: data, iter], ids=["dataset", "iterator"])
def test_a_whole_epoch_in_one_function(source, grouped):
    def run(prepare):
        model = prepare(nested_model())

        def step(x):
            with tf.GradientTape() as tape:
                loss = mse(model(x))
            descend(model.trainable_weights, tape.gradient(loss, model.trainable_weights))
            return loss

        scope = layerclock.step if grouped else contextlib.nullcontext

        @tf.function
        def epoch(data):
            total = 0.0
            for x in data:
                with scope():
                    total += step(x)
            return total

        data = tf.data.Dataset.from_tensors(X).repeat(5).prefetch(2)
        return [epoch(source(data)) for _ in range(2)], model.get_weights()

    profile = layerclock.report(same_as_twin(run)[0])
    assert (profile.mode, profile.step.count, profile.warmup) == ("train", 9, 1)
    assert_timed(profile, *NESTED_PATHS)


def test_a_region_around_a_long_loop_loses_no_records(monkeypatch):
    monkeypatch.setattr(collector, "read_every", 1)
    model = layerclock.instrument(nested_model())
    with layerclock.region("epoch"):
        for _ in range(3):
            model(X)
            _core.write([0, 0, 0] * (_core.CAPACITY // 2), 0)
    profile = layerclock.report(model)
    assert (steps(profile), profile.dropped) == (3, 0)


def test_tf_gradients(compiled):
    model = layerclock.instrument(nested_model())
    weights = [weight.value for weight in model.trainable_weights]
    as_step(lambda x: tf.gradients(mse(model(x)), weights), compiled)(X)
    assert_timed(layerclock.report(model), *NESTED_PATHS)


def test_gradient_accumulation_grouped_into_one_step(execution):
    def run(prepare):
        model, optimizer = prepare(nested_model()), keras.optimizers.Adam()
        optimizer.build(model.trainable_weights)

        def gradients_of(x):
            with tf.GradientTape() as tape:
                loss = keras.losses.MeanSquaredError()(Y, model(x))
            return tape.gradient(loss, model.trainable_weights)

        gradients_of, apply = as_step(gradients_of, execution), as_step(optimizer.apply, execution)
        data = iter(tf.data.Dataset.from_tensors(X).repeat())
        for _ in range(3):
            with layerclock.step():
                parts = [gradients_of(next(data)) for _ in range(2)]
                apply([tf.add_n(each) for each in zip(*parts, strict=True)])
        return model.get_weights()

    profile = layerclock.report(same_as_twin(run)[0])
    assert (profile.mode, profile.execution, profile.step.count) == ("train", execution, 2)
    assert profile["inner"].calls == 2
    observed = [phase for phase, timing in profile.phases.items() if timing]
    assert observed == ["data", "forward", "loss", "backward", "optimizer", "other"]


def test_step_inside_a_compiled_function_counts_only_for_the_models_it_calls(compiled):
    model, idle = layerclock.instrument(nested_model()), layerclock.instrument(nested_model())

    def both(x):
        with layerclock.step():
            return model(x) + model(-x)

    both = as_step(both, compiled)
    for _ in range(3):
        both(X)
    profile = layerclock.report(model)
    assert (profile.mode, profile.step.count, profile["head"].calls) == ("predict", 2, 2)
    with pytest.raises(layerclock.LayerclockError, match="No step"):
        layerclock.report(idle)


def test_gan(execution):
    def run(prepare):
        generator = prepare(keras.Sequential([keras.Input((4,)), layers.Dense(4, name="make")]))
        critic = prepare(nested_model())

        def step(x):
            with tf.GradientTape() as critic_tape, tf.GradientTape() as generator_tape:
                fake = critic(generator(-x))
                critic_loss, generator_loss = mse(critic(x)) + mse(-fake), mse(fake)
            for_critic = critic_tape.gradient(critic_loss, critic.trainable_weights)
            for_generator = generator_tape.gradient(generator_loss, generator.trainable_weights)
            descend(critic.trainable_weights, for_critic)
            descend(generator.trainable_weights, for_generator)

        step = as_step(step, execution)
        for _ in range(3):
            step(tf.constant(X))
        return generator.get_weights(), critic.get_weights()

    generator, critic = map(layerclock.report, same_as_twin(run))
    assert (steps(generator), steps(critic)) == (3, 6)
    assert_timed(generator, "make")
    assert critic["inner"].backward.count == critic.step.count


def test_overridden_train_step_that_never_calls_the_model(execution):
    class AutoEncoder(keras.Model):
        def __init__(self):
            super().__init__()
            self.encode, self.decode = (
                layers.Dense(2, name="encode"),
                layers.Dense(4, name="decode"),
            )
            self.tracker = keras.metrics.Mean()

        def train_step(self, data):
            with tf.GradientTape() as tape:
                rebuilt = self.decode(self.encode(data[0]))
                with layerclock.region("error"):
                    loss = tf.reduce_mean((rebuilt - data[0]) ** 2)
            self.optimizer.apply(
                tape.gradient(loss, self.trainable_weights), self.trainable_weights
            )
            self.tracker.update_state(loss)
            return {"loss": self.tracker.result()}

    def run(prepare):
        model = prepare(AutoEncoder())
        model.compile("sgd", **COMPILE[execution])
        return fit(model).history["loss"], [each.numpy() for each in model.trainable_weights]

    profile = layerclock.report(same_as_twin(run)[0])
    assert (paths(profile), steps(profile)) == (["encode", "decode", "error"], 4)
    assert_timed(profile, "encode", "decode", "error")
    assert profile.phases.optimizer.count == profile.phases.metrics.count == 3


def test_regions_between_calls_join_the_step_of_the_model_that_is_training(execution):
    model, idle = layerclock.instrument(nested_model()), layerclock.instrument(nested_model())
    idle(X)

    def step(x):
        with layerclock.region("augment"):
            x = x * 2
        with tf.GradientTape() as tape:
            with layerclock.region("around"):
                prediction = model(x)
            with layerclock.region("penalty"), layerclock.region("square"):
                loss = mse(prediction)
        return tape.gradient(loss, model.trainable_weights)

    step = as_step(step, execution)
    for _ in range(4):
        step(tf.constant(X))
    profile = layerclock.report(model)
    assert (profile.mode, steps(profile), profile.dropped) == ("train", 4, 0)
    assert_timed(profile, "penalty", "penalty/square", "around")
    assert (profile["augment"].type, profile["augment"].backward) == ("region", None)
    assert {
        (profile[name].calls, profile[name].forward.count) for name in ("augment", "penalty")
    } == {(1, 3)}
    assert profile["around"].forward.total > profile["block"].forward.total
    assert "penalty" not in layerclock.report(idle)


def test_region_inside_a_layer(execution):
    def activation(x):
        with layerclock.region("squash"):
            return tf.tanh(x)

    model = keras.Sequential([keras.Input((4,)), layers.Dense(1, activation, name="dense")])
    model.compile("sgd", "mse", **COMPILE[execution])
    fit(layerclock.instrument(model))
    profile = layerclock.report(model)
    assert paths(profile) == ["dense", "dense/squash"]
    assert_timed(profile, "squash")


class Affine(tf.Module):
    def __init__(self, name):
        super().__init__(name=name)
        self.weight = tf.Variable(np.random.normal(size=(4, 4)).astype("float32"))

    def __call__(self, x):
        return tf.tanh(x @ self.weight)


class Stack(tf.Module):
    def __init__(self):
        super().__init__()
        self.parts = [Affine("one"), Affine("two")]
        self.head = layers.Dense(1, name="head")
        self.head.build((None, 4))

    def __call__(self, x):
        return self.head(self.parts[1](self.parts[0](x)))


class CompiledStack(Stack):
    __call__ = tf.function(Stack.__call__)


@pytest.mark.parametrize("kind", [Stack, CompiledStack])
def test_plain_module(kind, execution):
    def run(prepare):
        model = prepare(kind())
        weights = [part.weight for part in model.parts]

        def step(x):
            with tf.GradientTape() as tape:
                loss = mse(model(x))
            descend(weights, tape.gradient(loss, weights))

        step = as_step(step, execution)
        for _ in range(3):
            step(tf.constant(X))
        return weights

    methods = vars(Affine)["__call__"], vars(kind)["__call__"]
    (model,) = same_as_twin(run)
    profile = layerclock.report(model)
    assert (paths(profile), steps(profile)) == (["one", "two", "head"], 3)
    assert [row.params for row in profile.layers] == [16, 16, 5]
    assert_timed(profile, "one", "two", "head")
    layerclock.remove(model)
    assert (vars(Affine)["__call__"], vars(kind)["__call__"]) == methods


@pytest.mark.parametrize("scope", [contextlib.nullcontext, tf.GradientTape])
def test_a_function_traced_before_instrument_is_named(scope, complaints):
    model = nested_model()

    @tf.function
    def my_step(x):
        return model(x)

    my_step(X)
    layerclock.instrument(model)
    with scope():
        my_step(X)
    message = "The tf.function 'my_step' was traced before instrument"
    assert message in complaints.pop()
    with pytest.raises(layerclock.LayerclockError, match=message):
        layerclock.report(model)
    model(X)
    assert message in layerclock.report(model).notes[-1]


def test_a_loaded_function_inside_a_timed_layer_draws_no_complaint(tmp_path):
    nested_model().export(str(tmp_path), verbose=False)
    model = keras.Sequential([keras.Input((4,)), layers.TFSMLayer(str(tmp_path), name="loaded")])
    layerclock.instrument(model)(X)
    assert layerclock.report(model)["loaded"].calls == 1


def test_vectorised_layers_say_why_they_have_no_time(complaints):
    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.each = layers.Dense(1, dtype="mixed_float16", name="each")
            self.each.build((1, 4))

        def call(self, x):
            return tf.vectorized_map(lambda row: self.each(row[None])[0], x)

    model = layerclock.instrument(Net())
    model.compile("sgd", "mse", jit_compile=False)
    fit(model)
    row = layerclock.report(model)["each"]
    assert (row.forward, row.backward) == (None, None)
    assert "tf.vectorized_map" in row.note
    tf.vectorized_map(model, tf.constant(X[None]))
    assert "tf.vectorized_map are not timed" in complaints.pop()


def test_a_py_function_that_calls_the_model_does_not_disturb_the_step():
    model = layerclock.instrument(nested_model())

    @tf.function
    def step(x):
        with layerclock.step(), tf.GradientTape() as tape:
            noise = tf.py_function(lambda x: model(x), [x], tf.float32)
            loss = mse(model(x) + tf.stop_gradient(noise))
            return tape.gradient(loss, model.trainable_weights)

    for _ in range(3):
        step(X)
    train, predict = (layerclock.report(model, mode) for mode in ("train", "predict"))
    assert (steps(train), train["head"].calls, steps(predict)) == (3, 1, 3)


def test_two_threads_keep_their_records_apart(execution):
    model = layerclock.instrument(nested_model())

    def gradients(x):
        with tf.GradientTape() as tape:
            loss = mse(model(x))
        return tape.gradient(loss, model.trainable_weights)

    step = as_step(gradients, execution)
    step(X)
    threads = [threading.Thread(target=lambda: [step(X) for _ in range(30)]) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    profile = layerclock.report(model)
    assert (profile.step.count, profile.dropped) == (60, 0)
    assert {(row.calls, row.backward.count) for row in profile.layers} == {(1, 60)}
    assert min(row.forward.min for row in profile.layers) > 0


def test_a_step_whose_whole_forward_pass_is_pruned(compiled):
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1, name="linear")])
    layerclock.instrument(model)

    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(model(x))
        return tape.gradient(loss, model.trainable_weights)

    as_step(step, compiled)(X)
    profile = layerclock.report(model)
    assert (profile.dropped, profile["linear"].backward.count) == (0, 1)
    assert profile["linear"].forward is None
    assert profile["linear"].note == "its output is unused, so only its gradient is computed"
