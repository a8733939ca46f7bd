"""The optimizer's time by layer, and the ops of a phase."""

import keras
import numpy as np
import pytest
from keras import layers
from support import COMPILE, X, Y, nested_model, same_as_twin

import layerclock
from layerclock._frameworks.tensorflow.op import compiler_hook

TOKENS, LABELS = np.arange(24).reshape(8, 3), np.ones((8, 3, 4), "float32")


def trained(prepare, execution, optimizer, **options):
    block = keras.Sequential([layers.Embedding(2**15, 4, name="table")], name="block")
    model = keras.Sequential([keras.Input((3,)), block, layers.Dense(4, name="head")])
    model.compile(optimizer, "mse", **COMPILE[execution])
    prepare(model, **options).fit(TOKENS, LABELS, batch_size=2, shuffle=False, verbose=0)
    return model


def test_a_large_layer_is_measured_and_a_small_one_estimated(execution):
    (model,) = same_as_twin(lambda prepare: trained(prepare, execution, "adamw").get_weights())
    profile = layerclock.report(model)
    table, head = profile["table"].optimizer, profile["head"].optimizer
    is_measured = execution != "xla" or compiler_hook.is_available()
    assert len(table.samples) == (profile.step.count if is_measured else 0)
    assert (head.samples, head._estimated) == ((), head.total)
    assert profile["block"].optimizer.total == table.total
    assert table.total + head.total == pytest.approx(profile.phases.optimizer.total)


def test_updates_in_a_branch_are_measured_too():
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam())
    profile = layerclock.report(trained(layerclock.instrument, "graph", optimizer, costs=True))
    assert profile["table"].optimizer._estimated == 0
    assert profile["table"]._memory.optimizer == 2 * profile["table"].param_bytes


def test_ops_lists_the_optimizer_and_leaves_it_as_it_was():
    model = nested_model()
    model.compile("adam", "mse", jit_compile=False)
    before = model.get_weights()
    found = layerclock.ops(model, X, Y, "optimizer")
    assert "AssignSubVariableOp" in {op.type for op in found["optimizer"].forward.ops}
    assert not model.optimizer.built
    np.testing.assert_equal(model.get_weights(), before)
    with pytest.raises(layerclock.LayerclockError, match="no optimizer"):
        layerclock.ops(keras.Sequential([layers.Dense(1)]), X, layer="optimizer")
