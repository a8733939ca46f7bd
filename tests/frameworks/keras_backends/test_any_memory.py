"""The optimizer's state goes to the layer whose weight it is kept for, on every backend."""

import keras
import pytest
from keras import layers, optimizers

import layerclock
from layerclock._runtime.registry import Registry

KERNEL, BIAS = 4 * 6 * 4, 6 * 4


@pytest.mark.parametrize(
    ("make", "state"),
    [
        (optimizers.SGD, 0),
        (lambda: optimizers.Adam(use_ema=True), 3 * (KERNEL + BIAS)),
        (lambda: optimizers.LossScaleOptimizer(optimizers.SGD(momentum=0.9)), KERNEL + BIAS),
    ],
)
def test_optimizer_state_by_layer(make, state):
    blocks = [keras.Sequential([layers.Dense(6, name="twin")], name=name) for name in "ab"]
    blocks[1].trainable = False
    model = keras.Sequential([keras.Input((4,)), *blocks])
    model.compile(make(), "mse")
    model.optimizer.build(model.trainable_weights)
    layerclock.instrument(model, costs=True)
    (session,) = (each[id(model)] for each in Registry.instances if id(model) in each)
    paths = session.tree.timed_paths()
    held = {paths[row]: (x.gradients, x.optimizer) for row, x in session.memory().items()}
    assert held == {"a/twin": (KERNEL + BIAS, state), "b/twin": (0, 0)}
