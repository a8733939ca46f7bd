"""Charge the copy of a batch to the GPU to `data`, in eager mode and before a call of XLA.

TensorFlow copies a tensor when the first op needs it, so that op's layer would pay. A marker that
awaits the batch is that op instead. The runtime keeps the copy with the tensor, so none is added.
A graph copies its inputs itself: see `markers/gpu_graphs.py`.
"""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from layerclock._frameworks.tensorflow import gpus, private_tf
from layerclock._frameworks.tensorflow.hooks.op_groups import OpGroup
from layerclock._frameworks.tensorflow.hooks.trackers import EagerTracker, eager_tracker
from layerclock._frameworks.tensorflow.markers.gpu_graphs import is_copied
from layerclock._frameworks.tensorflow.op import op_library
from layerclock._frameworks.tensorflow.session import TensorFlowSession, locate
from layerclock._runtime.registry import guarded
from layerclock._runtime.scopes import Kind, Scope
from layerclock._runtime.stamps import stamps_for_move

_DATA = Scope(Kind.PHASE, phase="data")


def is_on_host(tensor: Any) -> bool:
    return "CPU:" in tensor.backing_device


@guarded
def wait_for(batch: Any, session: TensorFlowSession) -> None:
    """Under a strategy, the input pipeline has already put each replica's batch on its GPU."""
    tracker = eager_tracker()
    if not tracker.sees_gpus or len(session.replicas) > 1 or session.stopped:
        return
    tensors = [
        each
        for each in tf.nest.flatten(batch)
        if isinstance(each, private_tf.EagerTensor) and is_on_host(each)
        if is_copied(each.dtype, each.shape.num_elements())
    ]
    if not (tensors and (gpu := gpus.home_of(session.replicas[0]))):
        return
    outer = tracker.group.stack
    try:
        tracker.move(OpGroup.next((*outer, _DATA), tracker.within))
        with tf.device(gpu.name), private_tf.off_the_tape():
            op_library.mark(tracker.off_token, [], awaited=tensors)
    finally:
        tracker.move(OpGroup.next(outer, tracker.within))


@guarded
def begin_in_graph(tracker: EagerTracker) -> None:
    """A graph may start to copy before its first marker has run. Its markers end the phase."""
    in_data = locate((*tracker.group.stack, _DATA))
    tracker.record(tracker.positions, stamps_for_move(tracker.positions, in_data))
