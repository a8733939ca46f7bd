"""What must hold on any device. On a real GPU, these are the tests marked `gpu`."""

import keras
import pytest
import tensorflow as tf
from support import COMPILE, assert_timed, fit, same_as_twin

import layerclock


class Staged(keras.Layer):
    def build(self, _):
        self.up, self.down = self.add_weight((4, 8)), self.add_weight((8, 4))

    def call(self, x):
        x = tf.tanh(layerclock.mark(x, "up") @ self.up)
        return layerclock.mark(x, "down") @ self.down


def test_fit_is_timed_on_the_devices_clock_and_trains_as_before(device, execution):
    if device == "cuda" and not tf.config.list_physical_devices("GPU"):
        pytest.skip("TensorFlow sees no GPU")

    def run(prepare):
        stack = [keras.layers.Dense(4, name="first"), Staged(name="block"), keras.layers.Dense(1)]
        model = prepare(keras.Sequential([keras.Input((4,)), *stack]))
        model.compile("sgd", "mse", **COMPILE[execution])
        return fit(model).history["loss"], model.get_weights()

    tf.config.experimental.enable_tensor_float_32_execution(False)
    (model,) = same_as_twin(run, exact=execution == "eager")
    profile = layerclock.report(model)
    assert profile.clock == {"cpu": "steady_clock", "cuda": "cuda_events"}[device]
    assert (profile.execution, profile.step.count, profile.dropped) == (execution, 3, 0)
    assert_timed(profile, "first", "block/up", "block/down")
    assert (profile["first"].forward_host is not None) == (device == "cuda")
    phases = sum(each.total for each in profile.phases.values() if each)
    assert phases == pytest.approx(profile.step.total)
