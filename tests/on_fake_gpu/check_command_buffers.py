"""XLA as it is by default on a GPU, where it replays runs of kernels as CUDA graphs."""

import os

import keras
import script
from support import X

import layerclock

os.environ["XLA_FLAGS"] = "--xla_gpu_autotune_level=0 --xla_gpu_graph_min_graph_size=1"


def test_markers_stay_outside_the_graphs_and_run_in_every_step():
    stack = [keras.layers.LayerNormalization(name=name) for name in "ab"]
    model = layerclock.instrument(keras.Sequential([keras.Input((4,)), *stack]))
    model.compile("sgd", "mse")
    for _ in range(5):
        model.train_on_batch(X, X)
    profile = layerclock.report(model)
    assert script.count("graph launch") > 0
    assert (profile.execution, profile.dropped, profile["b"].backward.count) == ("xla", 0, 4)
