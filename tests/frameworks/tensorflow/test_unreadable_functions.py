"""A function that layerclock cannot look into is one op of the layer that calls it."""

import keras
import pytest
import tensorflow as tf
from support import COMPILE, assert_timed, fit, same_as_twin
from tensorflow.python.framework import function

import layerclock


def defun():
    square = function.Defun(tf.float32, func_name="square")(lambda x: x * x)
    return lambda x: tf.ensure_shape(square(x), x.shape)


def defun_in_a_loop():
    square = defun()
    return lambda x: tf.while_loop(
        lambda _: True, lambda x: [square(x)], [x], maximum_iterations=1
    )[0]


def imported_graph_with_a_legacy_loop():
    with tf.Graph().as_default() as graph:
        tf.compat.v1.disable_control_flow_v2()
        try:
            tf.identity(tf.while_loop(lambda n: n < 3, lambda n: [n + 1], [0.0])[0], "three")
        finally:
            tf.compat.v1.enable_control_flow_v2()
    imported = tf.compat.v1.wrap_function(
        lambda: tf.import_graph_def(graph.as_graph_def(), return_elements=["three:0"])[0], []
    )
    return lambda x: x * tf.ensure_shape(imported(), ())


def dataset_in_a_call():
    return lambda x: x * tf.data.Dataset.range(3).reduce(0.0, lambda total, _: total + 1)


@pytest.mark.filterwarnings("ignore:Gradients do not exist")  # a tape cannot see into a Defun
@pytest.mark.parametrize(
    ("make", "execution"),
    [
        (defun, "graph"),
        (defun, "xla"),
        (defun_in_a_loop, "graph"),
        (defun_in_a_loop, "xla"),
        (imported_graph_with_a_legacy_loop, "graph"),
        (dataset_in_a_call, "graph"),
    ],
)
def test_the_model_is_timed_and_trains_the_same(make, execution):
    def run(prepare):
        odd = keras.layers.Lambda(make(), (4,), name="odd")
        stack = [
            keras.layers.Dense(4, "tanh", name="first"),
            odd,
            keras.layers.Dense(1, name="head"),
        ]
        model = prepare(keras.Sequential([keras.Input((4,)), *stack]))
        model.compile("sgd", "mse", **COMPILE[execution])
        fit(model)
        return model.get_weights()

    profile = layerclock.report(same_as_twin(run)[0])
    assert all(row.forward for row in profile)
    assert_timed(profile, "head")
