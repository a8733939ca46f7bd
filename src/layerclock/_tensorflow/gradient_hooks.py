"""Charge the gradient of each op to the place that made the op.

TensorFlow differentiates one op at a time. While an op's gradient function runs, the cursor stands
at the mirror image of the visit that made the op. No gradient is touched.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from layerclock._patching import Function
from layerclock._tensorflow import op_labels, private_tf, turns
from layerclock._tensorflow.cursor import Cursor, EagerCursor, current_cursor, labels_of
from layerclock._tensorflow.frames import NOWHERE, Frame, Kind, Visit, nest
from layerclock._tensorflow.scopes import Inside
from layerclock._tensorflow.session import guarded


def install(undo: ExitStack) -> None:
    private_tf.hook_function_recording(undo, _record_function)
    private_tf.hook_backward_passes(undo, _run_backward_pass)
    private_tf.hook_tape_gradients(undo, _differentiate_taped_op)
    private_tf.hook_graph_gradients(undo, _differentiate_graph_op)
    private_tf.hook_gradient_sums(undo, _sum_gradients)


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
        visit, unlabelled = _visit_that_made(op_type), backward_function

        def backward_function(*gradients: Any) -> Any:
            return _differentiate(visit, unlabelled, *gradients)

    return original(op_type, output_tensors, input_tensors, backward_function, *args, **kwargs)


def _visit_that_made(op_type: str) -> Visit:
    """If a function has just run untimed, so must its gradient, whatever runs in between."""
    cursor = current_cursor()
    if isinstance(cursor, EagerCursor) and cursor.untimed_call:
        (name, frame), cursor.untimed_call = cursor.untimed_call, None
        if name == op_type:
            return Visit.next((*cursor.visit.place, frame), cursor.within)
    return cursor.visit


class BackwardPass:
    """The visits of one call of `tape.gradient` or `tf.gradients`."""

    def __init__(self, cursor: Cursor) -> None:
        self._cursor = cursor
        self._start = cursor.visit
        self._mirrors: dict[Visit, Visit] = {}
        self._authors: dict[int, Visit] = {}  # by the id of a gradient

    def new_mirror_of(self, forward: Visit) -> Visit:
        """A tape interleaves parallel branches. Ordering by forward visit keeps layers whole."""
        place = nest(self._start.place, (frame.mirrored() for frame in forward.place))
        return Visit(place, (*self._start.order, -forward.serial))

    def continue_here(self, forward: Visit) -> None:
        """The gradients of the ops before a mark run where its mirror marker has just led."""
        self._mirrors[forward] = self._cursor.visit

    @guarded
    def visit_mirror_of(self, forward: Visit) -> Visit:
        if forward not in self._mirrors:
            self._mirrors[forward] = self.new_mirror_of(forward)
        mirror = self._mirrors[forward]
        if self._cursor.visit is not mirror:
            self._cursor.move(mirror)
        return mirror

    @guarded
    def credit(self, visit: Visit, gradients: Any) -> None:
        gradients = list(gradients) if isinstance(gradients, list | tuple) else [gradients]
        self._authors.update((id(each), visit) for each in gradients if each is not None)
        self._cursor.produced(visit, gradients)

    @guarded
    def visit_sum_of(self, terms: Sequence[Any]) -> Visit | None:
        """A tensor used many times gets many gradients. Whoever made most pays for their sum."""
        authors = [self._authors[id(term)] for term in terms if id(term) in self._authors]
        if not authors:
            return None
        authors.sort(key=lambda visit: visit.order, reverse=True)  # so that the last wins a tie
        ((place, _),) = Counter(visit.place for visit in authors).most_common(1)
        self._cursor.move(Visit(place, authors[0].order))
        return self._cursor.visit


def _run_backward_pass(original: Function, /, *args: Any, **kwargs: Any) -> Any:
    cursor = current_cursor()
    outer = cursor.backward_pass
    with Inside(Frame(Kind.PHASE, phase="backward")):
        try:
            cursor.backward_pass = BackwardPass(cursor)
            return original(*args, **kwargs)
        finally:
            cursor.backward_pass = outer
            if isinstance(cursor, EagerCursor):
                turns.passed_backward(cursor)


def _differentiate(forward: Visit, gradient_function: Function, *args: Any) -> Any:
    cursor = current_cursor()
    backward_pass, within, outer = cursor.backward_pass, cursor.within, cursor.differentiating
    visit = backward_pass.visit_mirror_of(forward) if backward_pass else None
    if backward_pass is None or visit is None:  # forward-mode autodiff calls these functions too
        return gradient_function(*args)
    try:
        cursor.backward_pass, cursor.within = None, visit.order
        cursor.differentiating = backward_pass
        gradients = gradient_function(*args)
    finally:
        cursor.backward_pass, cursor.within, cursor.differentiating = backward_pass, within, outer
    backward_pass.credit(visit, gradients)
    return gradients


def _differentiate_taped_op(original: Function, op_type: str, attrs: Any, *args: Any) -> Any:
    return _differentiate(op_labels.visit_of(attrs), original, op_type, attrs, *args)


def _differentiate_graph_op(original: Function, scope: str, op: Any, *args: Any) -> Any:
    labels = labels_of.get(op.graph)
    return _differentiate(labels.visit_of(op) if labels else NOWHERE, original, scope, op, *args)


def _sum_gradients(original: Function, /, *args: Any, **kwargs: Any) -> Any:
    backward_pass = current_cursor().backward_pass
    visit = backward_pass.visit_sum_of(args[0]) if backward_pass and args else None
    total = original(*args, **kwargs)
    if backward_pass and visit:
        backward_pass.credit(visit, total)
    return total
