"""What `costs=True` counts in every framework."""

import numpy as np
from drivers import Dense, net
from observing import nested

import layerclock
from layerclock._runtime import roofline, session

PRODUCT = 2 * 8 * 4 * 4
WEIGHT, BATCH = 4 * 4 * 4, 8 * 4 * 4


def counted(driver, description, **options):
    model = layerclock.instrument(driver.build(description), costs=True, **options)
    driver.train(model, steps=4)
    return model


def test_work_and_memory_include_children(driver):
    profile = layerclock.report(counted(driver, nested()))
    first, block, inner = profile["first"], profile["block"], profile["block/inner"]
    # Nothing needs the gradient of the batch.
    assert (first.forward_flops, first.backward_flops) == (PRODUCT, PRODUCT)
    assert (inner.forward_flops, inner.backward_flops) == (PRODUCT, 2 * PRODUCT)
    assert (block.forward_flops, block.backward_flops) == (2 * PRODUCT, 4 * PRODUCT)
    assert (inner.param_bytes, block.param_bytes) == (WEIGHT, 2 * WEIGHT)
    assert inner._memory.gradients == WEIGHT
    assert inner._forward_work.bytes == WEIGHT + 2 * BATCH
    assert 0 < block.efficiency <= 1
    assert profile.notes == ()
    if not driver.steps_are_programs:  # JAX keeps 1 - tanh² too
        assert (first.saved_bytes, inner.saved_bytes) == (2 * BATCH, BATCH)
    assert block.saved_bytes == 2 * inner.saved_bytes > 0


def test_a_layer_that_is_called_twice_works_twice_and_is_held_once(driver):
    model = counted(driver, net(lambda x, a, b: a(b(a(x))), a=Dense(), b=Dense()), every=2)
    row = layerclock.report(model)["a"]
    assert (row.forward_flops, row.param_bytes) == (2 * PRODUCT, WEIGHT)


def test_counting_changes_no_weight(driver):
    untouched = driver.build(nested())
    driver.train(untouched, steps=4)
    model = counted(driver, nested())
    np.testing.assert_array_equal(driver.weights(model), driver.weights(untouched))


def test_the_roofline_is_measured_once(driver, monkeypatch, tmp_path):
    monkeypatch.setattr(session, "roofline_of", roofline.roofline_of)
    for name, value in {"_SIDES": (64,), "_WORKING_SETS": (2**16,), "_PATIENCE": 0}.items():
        monkeypatch.setattr(roofline, name, value)
    monkeypatch.setattr(roofline, "_known", {})
    monkeypatch.setattr(roofline, "cache_folder", lambda: tmp_path)
    model = counted(driver, net(a=Dense()))
    measured = layerclock.report(model)._costs.roofline
    assert [each.dtype for each in measured.peaks] == ["float32"]
    assert layerclock.report(model)._costs.roofline == measured
