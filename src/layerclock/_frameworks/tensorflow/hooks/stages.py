"""`mark`: cut a layer's call into stages, with a marker op on the tensor between two of them.

The op's registered gradient is its mirror image, which starts the backward pass of the stage
before. A gradient that goes round the marked tensor, as that of a weight or a skip connection
does, meets no marker. It is charged to the stage that made its op, as in `gradient_hooks.py`.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import tensorflow as tf

from layerclock._frameworks.tensorflow import private_tf
from layerclock._frameworks.tensorflow.costs import counting
from layerclock._frameworks.tensorflow.hooks.op_groups import OpGroup
from layerclock._frameworks.tensorflow.hooks.trackers import EagerTracker, Tracker, current_tracker
from layerclock._frameworks.tensorflow.op import op_library
from layerclock._runtime.registry import guarded
from layerclock._runtime.scopes import Kind, Scope

# In a graph, Keras's cross-entropies look behind these ops for the logits.
_READ_BY_LOSSES = ("Sigmoid", "Softmax")


def mark(x: Any, name: str) -> Any:
    marked = _start_stage(x, name)
    return x if marked is None else marked


@guarded
def _start_stage(x: Any, name: str) -> Any:
    tracker = current_tracker()
    if (isinstance(tracker, EagerTracker) and not tracker.positions) or private_tf.is_saving():
        return None
    stack = tracker.group.stack
    if stack and stack[-1].kind is Kind.STAGE:
        stack = stack[:-1]
    # The stage needs no end: leaving the layer returns to the scopes around it.
    stage = OpGroup.next((*stack, Scope(Kind.STAGE, name=name)), tracker.within, enters=True)
    values = tf.nest.flatten(x)
    outputs = _cross(tracker, stage, values)
    if isinstance(tracker, EagerTracker) and tracker.counts:
        counting.begin_scope(tracker, stage.stack[-1])
    tracker.produced(stage, outputs)
    if all(output is value for output, value in zip(outputs, values, strict=True)):
        return None
    return tf.nest.pack_sequence_as(x, outputs)


def _cross(tracker: Tracker, after: OpGroup, values: Sequence[Any]) -> list[Any]:
    """Move to `after` through a marker, and return `values` as they come out of it."""
    before, tensors = tracker.group, {id(each): each for each in values if _can_pass(each)}
    if not tensors:
        tracker.move(after)
        return list(values)
    with private_tf.off_the_tape():
        outputs = dict(zip(tensors, tracker.move_through(after, [*tensors.values()]), strict=True))
    for key, tensor in tensors.items():
        private_tf.copy_keras_attributes(tensor, outputs[key])
        private_tf.record_identity(
            op_library.MARKER, tensor, outputs[key], partial(_differentiate, before)
        )
    return [outputs.get(id(each), each) for each in values]


def _can_pass(value: Any) -> bool:
    """Other values have no gradient, or would have to be copied, converted or captured."""
    if not (isinstance(value, tf.Tensor) and op_library.carries_gradient(value)):
        return False
    if not tf.is_symbolic_tensor(value):
        return bool(private_tf.executing_eagerly())
    return value.graph is private_tf.default_graph() and value.op.type not in _READ_BY_LOSSES


def _differentiate(before: OpGroup, gradient: Any) -> Any:
    tracker = current_tracker()
    if (backward_pass := tracker.differentiating) is None:  # as after `remove`
        return gradient

    def mirror(tensors: list[Any]) -> list[Any]:
        return guarded(_cross)(tracker, backward_pass.new_mirror_of(before), tensors) or tensors

    registered = private_tf.registered_gradient(op_library.MARKER)
    _, gradient = registered(op_library.StageMarker(mirror), None, gradient)
    backward_pass.continue_here(before)
    return gradient
