"""Follow a mirrored strategy into its replicas.

Each replica runs in a thread of its own, but the threads take turns. So they share one tracker, and
each restores its own scopes when it resumes.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from layerclock._frameworks.patching import Function, patch_all
from layerclock._frameworks.tensorflow import private_tf
from layerclock._frameworks.tensorflow.hooks import op_labels
from layerclock._frameworks.tensorflow.hooks.op_groups import OpGroup
from layerclock._frameworks.tensorflow.hooks.scopes import Inside
from layerclock._frameworks.tensorflow.hooks.trackers import (
    EagerTracker,
    Tracker,
    adopting,
    current_tracker,
)
from layerclock._runtime.scopes import Kind, Scope, Stack


def install(undo: ExitStack) -> None:
    patch_all(undo, private_tf.REPLICA_CALLS, _call_for_each_replica)
    patch_all(undo, private_tf.MERGE_CALLS, _merge_call)


def _start_at(tracker: Tracker, stack: Stack, within: tuple[int, ...]) -> None:
    tracker.within, tracker.backward_pass = within, None
    tracker.move(OpGroup.next(stack, within))


@contextmanager
def _handing_over(tracker: Tracker) -> Iterator[None]:
    stack, within, backward_pass = tracker.group.stack, tracker.within, tracker.backward_pass
    try:
        yield
    finally:
        _start_at(tracker, stack, within)
        tracker.backward_pass = backward_pass


def _call_for_each_replica(
    original: Function, strategy: Any, function: Function, *rest: Any
) -> Any:
    tracker = current_tracker()
    stack, within = tracker.group.stack, tracker.within
    devices = tuple(strategy.extended.worker_devices)

    def in_replica(*args: Any, **kwargs: Any) -> Any:
        scope = Scope(Kind.REPLICA, replica=private_tf.replica_of_this_thread(), devices=devices)
        with adopting(tracker):
            _start_at(tracker, stack, within)
            with Inside(scope):
                return function(*args, **kwargs)

    # The threads share this one's op callbacks, so none of them may be the one to remove ours.
    labelling = isinstance(tracker, EagerTracker) and op_labels.start_labelling_eager_ops()
    try:
        with _handing_over(tracker):
            return original(strategy, in_replica, *rest)
    finally:
        if labelling:
            op_labels.stop_labelling_eager_ops()


def _merge_call(original: Function, context: Any, function: Function, *rest: Any) -> Any:
    tracker = current_tracker()
    stack, within = _shared_stack(tracker.group.stack), tracker.within

    def for_all_replicas(*args: Any, **kwargs: Any) -> Any:
        _start_at(tracker, stack, within)
        return function(*args, **kwargs)

    with _handing_over(tracker):
        return original(context, for_all_replicas, *rest)


def _shared_stack(stack: Stack) -> Stack:
    """Merged work keeps its phase. What a layer asks for, such as its statistics, is `reduce`."""
    start = next((i for i, scope in enumerate(stack) if scope.kind is Kind.REPLICA), len(stack))
    inner = stack[start:]
    if any(scope.kind is Kind.LAYER for scope in inner):
        return (*stack[:start], Scope(Kind.PHASE, phase="reduce"))
    return (
        *stack[:start],
        *(scope for scope in inner if scope.kind in (Kind.PHASE, Kind.STEP_BLOCK)),
    )
