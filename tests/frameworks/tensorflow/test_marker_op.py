"""The marker op."""

import threading

import numpy as np
import pytest
import tensorflow as tf
from support import as_step

from layerclock import _core
from layerclock._frameworks.tensorflow.op.op_library import mark
from layerclock._model.records import EXECUTIONS

CHANNEL = 2**30 + 1


def test_the_op_is_an_identity_that_records(execution):
    def function(x, thread_id):
        with tf.GradientTape() as tape:
            tape.watch(x)
            passed = [2 * x, tf.cast(x, tf.int64), x > 1]
            token, outputs = mark(
                token=thread_id, passed=passed, awaited=[x], stamps=[CHANNEL, 3, 4]
            )
            loss = outputs[0] ** 2
        return token, outputs, tape.gradient(loss, x)

    start = _core.position()
    results = as_step(function, execution)(tf.constant([1.0, 2.0]), tf.constant(9))
    flat = [each.numpy().tolist() for each in tf.nest.flatten(results)]
    assert flat == [9, [2, 4], [1, 2], [False, True], [8, 16]]
    source = EXECUTIONS.index("xla" if execution == "xla" else "graph")
    compiled = [(CHANNEL, _core.WARM_UP_CODE, 0, 0, source)] if execution == "xla" else []
    assert [r[1:6] for r in _core.read(start)[0].tolist()] == [
        *compiled * 2,
        *[(CHANNEL, 3, 4, 9, source)] * 2,  # the second is its gradient
    ]


@pytest.mark.parametrize(("token", "stamps"), [([1, 2], []), (1, [1, 2])])
def test_the_op_refuses_malformed_input(token, stamps):
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"scalar|triples"):
        mark(token=token, passed=[], awaited=[], stamps=stamps)


def test_concurrent_writers_lose_and_tear_nothing():
    @tf.function
    def write_many(thread_id):
        for _ in tf.range(2000):
            thread_id = mark(
                token=thread_id, passed=[], awaited=[], stamps=[CHANNEL, 1, 1, CHANNEL, 2, 2]
            )[0]
        return thread_id

    write_many.get_concrete_function(tf.constant(0))
    position, batches = _core.position(), []
    threads = [threading.Thread(target=write_many, args=[tf.constant(n)]) for n in (1, 2, 3)]
    for thread in threads:
        thread.start()
    while any(thread.is_alive() for thread in threads) or position < _core.position():
        records, position, lost = _core.read(position)
        batches += [records] if len(records) else []
        assert lost == 0
    records = np.concatenate(batches)
    np.testing.assert_array_equal(records["code"], records["tag"])
    for thread_id in (1, 2, 3):
        own = records[records["thread_id"] == thread_id]
        assert own["code"].tolist() == [1, 2] * 2000
        assert (np.diff(own["time"]) >= 0).all()
