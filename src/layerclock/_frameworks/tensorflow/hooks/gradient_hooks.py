"""Charge the gradient of each op to the layer that made the op.

TensorFlow differentiates one op at a time. While an op's gradient function runs, the tracker is
in the backward pass of the scopes in which that op was made. No gradient is touched.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from layerclock._frameworks.patching import Function, patch_all
from layerclock._frameworks.tensorflow import private_tf
from layerclock._frameworks.tensorflow.hooks import op_labels
from layerclock._frameworks.tensorflow.hooks.op_groups import NOWHERE, OpGroup
from layerclock._frameworks.tensorflow.hooks.scopes import Inside
from layerclock._frameworks.tensorflow.hooks.trackers import (
    EagerTracker,
    Labels,
    Tracker,
    current_tracker,
)
from layerclock._runtime import sampling
from layerclock._runtime.registry import guarded
from layerclock._runtime.scopes import Kind, Scope, nest


def install(undo: ExitStack) -> None:
    patch_all(undo, private_tf.FUNCTION_RECORDING, _record_function)
    patch_all(undo, private_tf.BACKWARD_PASSES, _run_backward_pass)
    private_tf.hook_tape_gradients(undo, _differentiate_taped_op)
    patch_all(undo, private_tf.GRAPH_GRADIENTS, _differentiate_graph_op)
    patch_all(undo, private_tf.GRADIENT_SUMS, _sum_gradients)


def _record_function(
    original: Function,
    op_type: str,
    output_tensors: Any,
    input_tensors: Any,
    backward_function: Function,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Custom gradients, variable reads and calls of traced functions reach the tape this way."""
    if private_tf.tape_is_active():
        group, unlabelled = _group_that_made(op_type), backward_function

        def backward_function(*gradients: Any) -> Any:
            return _differentiate(group, unlabelled, *gradients)

    return original(op_type, output_tensors, input_tensors, backward_function, *args, **kwargs)


def _group_that_made(op_type: str) -> OpGroup:
    """If a function has just run untimed, so must its gradient, whatever runs in between."""
    tracker = current_tracker()
    if isinstance(tracker, EagerTracker) and tracker.untimed_call:
        (name, scope), tracker.untimed_call = tracker.untimed_call, None
        if name == op_type:
            return OpGroup.next((*tracker.group.stack, scope), tracker.within)
    return tracker.group


class BackwardPass:
    """The op groups of one call of `tape.gradient` or `tf.gradients`."""

    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker
        self._start = tracker.group
        self._mirrors: dict[OpGroup, OpGroup] = {}
        self._authors: dict[int, OpGroup] = {}  # by the id of a gradient

    def new_mirror_of(self, forward: OpGroup) -> OpGroup:
        """A tape interleaves parallel branches. The forward pass, reversed, keeps layers whole."""
        stack = nest(self._start.stack, (scope.mirrored() for scope in forward.stack))
        return OpGroup(stack, (*self._start.order, -forward.serial))

    def continue_here(self, forward: OpGroup) -> None:
        """The gradients of the ops before a mark run where its mirror marker has just led."""
        self._mirrors[forward] = self._tracker.group

    @guarded
    def move_to_mirror_of(self, forward: OpGroup) -> OpGroup:
        if forward not in self._mirrors:
            self._mirrors[forward] = self.new_mirror_of(forward)
        mirror = self._mirrors[forward]
        if self._tracker.group is not mirror:
            self._tracker.move(mirror)
        return mirror

    @guarded
    def credit(self, group: OpGroup, gradients: Any) -> None:
        gradients = list(gradients) if isinstance(gradients, list | tuple) else [gradients]
        self._authors.update((id(each), group) for each in gradients if each is not None)
        self._tracker.produced(group, gradients)

    @guarded
    def move_to_sum_of(self, terms: Sequence[Any]) -> OpGroup | None:
        """A tensor used many times gets many gradients. Whoever made most pays for their sum."""
        authors = [self._authors[id(term)] for term in terms if id(term) in self._authors]
        if not authors:
            return None
        authors.sort(key=lambda group: group.order, reverse=True)  # so that the last wins a tie
        ((stack, _),) = Counter(group.stack for group in authors).most_common(1)
        self._tracker.move(OpGroup(stack, authors[0].order))
        return self._tracker.group


def _run_backward_pass(original: Function, /, *args: Any, **kwargs: Any) -> Any:
    tracker = current_tracker()
    outer = tracker.backward_pass
    with Inside(Scope(Kind.PHASE, phase="backward")):
        try:
            tracker.backward_pass = BackwardPass(tracker)
            return original(*args, **kwargs)
        finally:
            tracker.backward_pass = outer
            if isinstance(tracker, EagerTracker):
                sampling.passed_backward(tracker)


def _differentiate(forward: OpGroup, gradient_function: Function, *args: Any) -> Any:
    tracker = current_tracker()
    before = backward_pass, _, _ = tracker.backward_pass, tracker.within, tracker.differentiating
    group = backward_pass.move_to_mirror_of(forward) if backward_pass else None
    if backward_pass is None or group is None:  # forward-mode autodiff calls these functions too
        return gradient_function(*args)
    try:
        tracker.backward_pass, tracker.within = None, group.order
        tracker.differentiating = backward_pass
        gradients = gradient_function(*args)
    finally:
        tracker.backward_pass, tracker.within, tracker.differentiating = before
    backward_pass.credit(group, gradients)
    return gradients


def _differentiate_taped_op(original: Function, op_type: str, attrs: Any, *args: Any) -> Any:
    return _differentiate(op_labels.group_of(attrs), original, op_type, attrs, *args)


def _differentiate_graph_op(original: Function, scope: str, op: Any, *args: Any) -> Any:
    labels = Labels.by_graph.get(op.graph)
    return _differentiate(labels.group_of(op) if labels else NOWHERE, original, scope, op, *args)


def _sum_gradients(original: Function, /, *args: Any, **kwargs: Any) -> Any:
    backward_pass = current_tracker().backward_pass
    group = backward_pass.move_to_sum_of(args[0]) if backward_pass and args else None
    total = original(*args, **kwargs)
    if backward_pass and group:
        backward_pass.credit(group, total)
    return total
