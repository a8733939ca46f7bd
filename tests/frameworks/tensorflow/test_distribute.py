"""Replicas and workers."""

import pickle
import socket
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from ordering import ancestors, last_call, read_function
from support import (
    COMPILE,
    NESTED_PATHS,
    X,
    Y,
    as_step,
    assert_timed,
    fit,
    nested_model,
    same_as_twin,
    steps,
)
from tensorflow.python.eager import context

import layerclock


@pytest.fixture(scope="module")
def strategy():
    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])


@pytest.mark.parametrize("execution", ["eager", "graph"])
def test_fit_gives_a_profile_for_each_replica(strategy, execution):
    def run(prepare):
        with strategy.scope():
            stack = [
                keras.layers.Dense(4, name="body"),
                keras.layers.BatchNormalization(name="norm"),
            ]
            model = prepare(keras.Sequential([keras.Input((4,)), *stack, keras.layers.Dense(1)]))
            model.compile("adam", "mse", **COMPILE[execution])
        fit(model, batch_size=4, epochs=2)
        return model.get_weights()

    profile = layerclock.report(same_as_twin(run)[0])
    assert [replica.device for replica in profile.replicas] == ["CPU:0", "CPU:1"]
    for replica in profile.replicas:
        assert (steps(replica), replica.execution, replica.dropped) == (4, execution, 0)
        assert {row.calls for row in replica.layers} == {1}
        assert_timed(replica, "body", "norm")
        assert replica.phases.reduce.count == replica.phases.optimizer.count == replica.step.count
    assert "CPU:" in str(profile)


def test_replicas_run_side_by_side_and_meet_only_outside_the_layers(strategy):
    with strategy.scope():
        model = layerclock.instrument(nested_model())
    name, _ = last_call(lambda: fit(model, batch_size=4, callbacks=[Stop()]))
    inputs, markers, _ = read_function(name)
    devices = {node.name: node.device for node in context.context().get_function_def(name).node_def}
    products = [node for node in inputs if node.rpartition("/")[2].startswith("MatMul")]
    assert {devices[node][-5:] for node in products} == {"CPU:0", "CPU:1"}
    fetching = set.intersection(*(ancestors(inputs, node) for node in products)) & {*markers}
    for node in products:  # older Keras fetches the batch in this graph, between markers
        waits_for = ancestors(inputs, node) & {*markers, *products} - fetching
        assert {devices[each] for each in waits_for} == {devices[node]}


class Stop(keras.callbacks.Callback):
    def on_train_batch_end(self, batch, logs=None):
        self.model.stop_training = True


@pytest.mark.parametrize("execution", ["eager", "graph", "graph with a loop"])
def test_own_loop(strategy, execution):
    def run(prepare):
        with strategy.scope():
            model = prepare(nested_model())
            model.optimizer.build(model.trainable_weights)

        def on_replica():
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((model(X) - Y) ** 2)
            weights = model.trainable_weights
            model.optimizer.apply(tape.gradient(loss, weights), weights)

        def three_steps():
            for _ in tf.range(3) if "loop" in execution else range(3):
                strategy.run(on_replica)

        as_step(three_steps, execution)()
        return model.get_weights()

    replicas = layerclock.report(same_as_twin(run)[0]).replicas
    assert [(each.mode, steps(each), each.dropped) for each in replicas] == [("train", 3, 0)] * 2
    for replica in replicas:
        assert_timed(replica, *NESTED_PATHS)


def test_two_workers(tmp_path):
    with socket.socket() as first, socket.socket() as second:
        for each in (first, second):
            each.bind(("127.0.0.1", 0))
        ports = ",".join(str(each.getsockname()[1]) for each in (first, second))
    script, files = (
        Path(__file__).parents[2] / "helpers/worker.py",
        [tmp_path / "0", tmp_path / "1"],
    )
    workers = [
        subprocess.Popen([sys.executable, script, str(index), ports, file])
        for index, file in enumerate(files)
    ]
    try:
        for worker in workers:
            worker.wait(timeout=240)
    finally:
        for worker in workers:
            worker.kill()

    profiles = []
    for file in files:
        plain, timed, profile = pickle.loads(file.read_bytes())
        for expected, actual in zip(plain, timed, strict=True):
            np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-7)
        assert_timed(profile, *NESTED_PATHS)
        assert (profile.step.count, profile.phases.reduce.count) == (3, 3)
        profiles.append(profile)
    merged = layerclock.merge(profiles)
    assert [each.step for each in merged.replicas] == [each.step for each in profiles]
    assert "worker" in str(merged)
