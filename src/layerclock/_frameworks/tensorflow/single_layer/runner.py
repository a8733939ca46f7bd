"""The `LayerRunner` of TensorFlow."""

from __future__ import annotations

from layerclock._frameworks.tensorflow import restore_state
from layerclock._frameworks.tensorflow.single_layer import layer_bench, layer_copy, layer_inputs


class Runner:
    bench = layer_bench.LayerBench
    check_arguments = staticmethod(layer_copy.check_arguments)
    usual_shape = staticmethod(layer_inputs.usual_shape)
    map_shapes = staticmethod(layer_inputs.map_shapes)
    random_values = staticmethod(layer_inputs.random_values)
    restoring_random_state = staticmethod(restore_state.restoring_random_state)
