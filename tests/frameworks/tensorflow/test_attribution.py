"""Each piece of work lies between the markers of the layer and pass that it belongs to."""

from functools import partial

import keras
import pytest
import tensorflow as tf
from ordering import (
    Working,
    charges,
    charges_after_grappler,
    last_call,
    optimised_hlo,
    proven_charges,
    read_function,
    read_hlo,
    work,
    work_both_ways,
    working,
)
from support import COMPILE, X, as_step

import layerclock
from layerclock._frameworks.tensorflow.markers import data_edges, edges
from layerclock._frameworks.tensorflow.session import sessions

instrument = partial(layerclock.instrument, fused=False)  # `test_fused.py` has the other markers


def training_charges(model, execution, settings=None, **options):
    model.compile(**{"optimizer": "sgd", "loss": "mse", **options, **COMPILE[execution]})
    instrument(model, **settings or {})
    return charges(model, lambda: model.train_on_batch(X, X), execution)


def chain(*layers):
    return keras.Sequential([keras.Input((4,)), *layers])


def test_chain_with_a_frozen_layer(execution):
    model = chain(Working(name="a"), Working(name="frozen", trainable=False), Working(name="c"))
    eager = execution == "eager"  # a compiled step prunes the gradients that nobody reads
    expected = working("a", dx=eager) | working("frozen", dw=eager) | working("c")
    assert training_charges(model, execution) == expected


@pytest.mark.parametrize(
    ("join", "then"),
    [
        (tf.multiply, lambda x: x * 3),
        (tf.multiply, lambda x: x / 3),
        (tf.multiply, lambda x: 3 * (tf.random.uniform([8, 4]) * x)),
        (tf.add, lambda x: x + 3),
        (tf.subtract, lambda x: 3 - x),
    ],
)
def test_work_stays_in_its_layer_when_grappler_moves_the_next_layers_constant(join, then):
    def first(x):
        return join(work(x, "left"), work(x[::-1], "right"))

    stack = keras.layers.Lambda(first, name="first"), keras.layers.Lambda(then)
    model = instrument(chain(*stack))
    step = tf.function(model)
    found = charges_after_grappler(model, lambda: step(X))
    assert found == {"left": {"forward first"}, "right": {"forward first"}}


def test_parallel_branches(execution):
    inputs = keras.Input((4,))
    stem = Working(name="stem")(inputs)
    deep = Working(name="deeper")(Working(name="deep")(stem))
    model = keras.Model(inputs, deep + Working(name="short")(stem))
    expected = working("stem", dx=execution == "eager") | working("deep")
    assert training_charges(model, execution) == expected | working("deeper") | working("short")


class Block(keras.Model):
    def __init__(self, child, **kwargs):
        super().__init__(**kwargs)
        self.child = child

    def call(self, x):
        return self.child(work_both_ways(self.child(x), self.name))


def test_nested_layers_and_the_work_between_them(execution):
    model = Block(Block(Working(name="leaf"), name="middle"), name="root")
    assert training_charges(model, execution) == working("leaf", "middle/leaf") | {
        "middle.forward": {"forward middle"},
        "middle.backward": {"backward middle"},
        "root.forward": {"forward"},
        "root.backward": {"backward"},
    }


def test_layers_below_the_depth_are_their_parents_work(execution):
    model = Block(Block(Working(name="leaf"), name="middle"), name="root")
    found = training_charges(model, execution, {"depth": 1})
    assert found.items() >= working("leaf", "middle").items()


def test_loss_added_by_a_layer(execution):
    class Regularised(keras.layers.Layer):
        def call(self, x):
            self.add_loss(tf.reduce_sum(work_both_ways(2 * x, "penalty") ** 2))
            return x

    model = chain(Working(name="a"), Regularised(name="side"), Working(name="c"))
    found = training_charges(model, execution)
    assert found["penalty.forward"] == {"forward side"}
    assert found["penalty.backward"] == {"backward side"}


def test_gradient_function_of_a_stock_op(execution, monkeypatch):
    from tensorflow.python.framework.ops import _gradient_registry

    entry = _gradient_registry._registry["Erf"]
    monkeypatch.setitem(entry, "type", lambda op, dy: work(dy, "erf"))
    model = chain(Working(name="a"), keras.layers.Lambda(tf.math.erf, name="b"), Working(name="c"))
    assert training_charges(model, execution)["erf"] == {"backward b"}


def test_sum_of_gradients_goes_to_the_layer_that_made_most_terms(execution, monkeypatch):
    from tensorflow.python.ops import gen_math_ops

    add_n = gen_math_ops.add_n
    monkeypatch.setattr(gen_math_ops, "add_n", lambda terms: work(add_n(terms), "sum"))
    inputs = keras.Input((4,))
    stem = Working(name="stem")(inputs)
    single = Working(name="single")(stem)
    fan = keras.layers.Lambda(lambda x: tf.tanh(x) * tf.exp(x) * tf.abs(x), name="many")
    model = keras.Model(inputs, single + fan(stem))
    assert training_charges(model, execution)["sum"] == {"backward many"}


def test_phases(execution):
    class Optimizer(keras.optimizers.SGD):
        def update_step(self, gradient, variable, learning_rate):
            self.assign_sub(variable, 0.1 * gradient * work(variable, "update"))

    def loss(y, prediction):
        return tf.reduce_mean(work_both_ways(prediction - y, "loss") ** 2, axis=-1)

    def metric(y, prediction):
        return work(y, "metric")

    model = chain(Working(name="a"))
    found = training_charges(model, execution, optimizer=Optimizer(), loss=loss, metrics=[metric])
    assert found == working("a", dx=execution == "eager") | {
        "loss.forward": {"loss"},
        "loss.backward": {"loss"},
        "update": {"optimizer"},
        "metric": {"metrics"},
    }


def test_layers_behind_an_inner_function(compiled):
    model = instrument(chain(Working(name="a"), Working(name="b")))
    inner = tf.function(model)

    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(inner(X) ** 2)
        return tape.gradient(loss, model.trainable_weights)

    found = charges(model, as_step(step, compiled), compiled)
    assert found == working("a", dx=False) | working("b")


def test_regions(execution):
    model = instrument(chain(Working(name="a")))

    def step(x):
        with layerclock.region("before"):
            x = work(x, "before")
        with tf.GradientTape() as tape:
            y = model(x)
            with layerclock.region("after"):
                loss = tf.reduce_sum(work_both_ways(y, "after") * y)
        return work(tape.gradient(loss, model.trainable_weights)[0], "elsewhere")

    step = as_step(step, execution)
    assert charges(model, lambda: step(X), execution) == working("a", dx=execution == "eager") | {
        "before": {"forward before"},
        "after.forward": {"forward after"},
        "after.backward": {"backward after"},
        "elsewhere": {"nobody"},
    }


@pytest.mark.parametrize("behind_function", [False, True])
def test_discriminator_step_gains_no_work_from_the_generator(compiled, behind_function):
    generator = instrument(chain(Working(name="g")))
    discriminator = instrument(chain(Working(name="d")))
    generate = tf.function(generator) if behind_function else generator

    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(discriminator(generate(x)) ** 2)
        return tape.gradient(loss, discriminator.trainable_weights)

    step = as_step(step, compiled)
    found = charges(discriminator, lambda: step(X), compiled)
    assert found == working("d", dx=False) | {
        "g.forward": {"nobody"},
        "g.weight.forward": {"nobody"},
    }
    assert layerclock.report(generator).mode == "predict"


def test_the_proof_fails_without_the_edges(compiled, monkeypatch):
    monkeypatch.setattr(edges.Edges, "_needs", lambda self, node: node.outputs)
    monkeypatch.setattr(data_edges, "_handovers", lambda *_: {})
    found = training_charges(chain(Working(name="a"), Working(name="b")), compiled)
    assert found.get("b.forward") != {"forward b"}


def test_xla_copies_no_weight_for_a_marker():
    stack = [keras.layers.Embedding(1000, 64), keras.layers.Flatten(), keras.layers.Dense(333)]
    model = keras.Sequential([keras.Input((4,), dtype="int32"), *stack])
    model.compile("sgd", "mse", jit_compile=True)
    instrument(model)
    batch = tf.zeros((8, 4), tf.int32), tf.zeros((8, 333))
    hlo = optimised_hlo(*last_call(lambda: model.train_on_batch(*batch))).decode()
    copies = [line for line in hlo.splitlines() if " copy(" in line or " select(" in line]
    assert "layerclock_mark" in hlo
    assert [line for line in copies if "[1000,64]" in line or "[256,333]" in line] == []


def test_xla_turns_a_convolutions_operands_around_inside_its_backward_pass():
    stack = [keras.layers.Conv2D(8, 3, name=name) for name in "abc"]
    model = keras.Sequential([keras.Input((9, 9, 4)), *stack])
    model.compile("sgd", "mse", jit_compile=True)
    instrument(model)
    batch = tf.ones((2, 9, 9, 4)), tf.ones((2, 3, 3, 8))
    inputs, markers, _ = read_hlo(optimised_hlo(*last_call(lambda: model.train_on_batch(*batch))))
    turning = {name: ["turning"] for name in inputs if "transpose" in name or "reverse" in name}
    found = proven_charges(sessions[id(model)], inputs, markers, turning)
    assert found == {"turning": {"backward a", "backward b", "backward c"}}


def test_xla_searches_for_a_pools_maxima_inside_its_backward_pass():
    stack = [
        keras.layers.Conv2D(8, 3),
        keras.layers.MaxPooling2D(name="pool"),
        keras.layers.Dense(8),
    ]
    model = keras.Sequential([keras.Input((10, 10, 4)), *stack])
    model.compile("sgd", "mse", jit_compile=True)
    instrument(model)
    batch = tf.ones((2, 10, 10, 4)), tf.ones((2, 4, 4, 8))
    hlo = optimised_hlo(*last_call(lambda: model.train_on_batch(*batch)))
    inputs, markers, _ = read_hlo(hlo)
    searches = {n: ["search"] for n in inputs if "window" in n and "iota" in str(inputs[n])}
    found = proven_charges(sessions[id(model)], inputs, markers, searches)
    assert found == {"search": {"backward pool"}}
    assert b"f32[2,8,8,8]{3,2,1,0} copy(" not in hlo


def test_work_that_xla_cannot_hold_back_is_noted():
    model = keras.Sequential([keras.Input((2, 2)), keras.layers.LSTM(4, name="lstm")])
    model.compile("sgd", "mse", jit_compile=True)
    instrument(model).train_on_batch(X.reshape(8, 2, 2), X)
    assert "may be charged to earlier rows" in layerclock.report(model)["lstm"].note


def test_layers_left_out_get_no_markers():
    def markers(**settings):
        model = chain(keras.Sequential([keras.layers.Dense(4) for _ in range(5)]))
        model.compile("sgd", "mse", jit_compile=False)
        instrument(model, **settings)
        return len(read_function(last_call(lambda: model.train_on_batch(X, X))[0])[1])

    assert markers() - markers(depth=1) == 2 * (5 - 1)
