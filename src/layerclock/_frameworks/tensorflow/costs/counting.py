"""Decide which steps are counted, and tell their counts what the thread does.

A counted step is warm-up. Only while one runs are eager ops hooked, so steady steps pay nothing.
"""

from __future__ import annotations

import time
import weakref
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import tensorflow as tf

from layerclock._errors import gist, log
from layerclock._frameworks.patching import Function
from layerclock._frameworks.tensorflow import private_tf
from layerclock._frameworks.tensorflow.costs import batch_sizes, out_of_memory
from layerclock._frameworks.tensorflow.costs.formulas import Attrs
from layerclock._frameworks.tensorflow.costs.state import OpenCount
from layerclock._frameworks.tensorflow.costs.step_count import StepCount
from layerclock._frameworks.tensorflow.hooks.trackers import EagerTracker, eager_tracker
from layerclock._frameworks.tensorflow.markers.traced_functions import TracedFunction
from layerclock._frameworks.tensorflow.session import TensorFlowSession
from layerclock._locks import new_lock
from layerclock._model.records import Mode, Shape, Signal
from layerclock._runtime.positions import Position
from layerclock._runtime.registry import guarded
from layerclock._runtime.scopes import Kind, Scope, Stack

_MOST_JOINED = 16  # calls of one traced function, in case their backward pass never comes
_MOST_VOID = 3  # as when a model makes a variable in every step
_UNKNOWN_BATCH = (
    "A compiled function fetches batches whose sizes its graph leaves open, so its work is not "
    "counted. Give the dataset batches of one known shape, or call the function on each batch."
)
_WHOLE = "whole"  # in the kind of a step block. That of a call is whether it trains.


@guarded
def begin_scope(tracker: EagerTracker, scope: Scope) -> None:
    """An eager scope has just been entered."""
    for replica, position in tracker.positions.items():
        session = replica.session
        if (
            not isinstance(session, TensorFlowSession)
            or replica.index
            or not session.counting.is_on
        ):
            continue
        if scope is position.owner and scope.kind is Kind.STEP_BLOCK:
            _begin_block(tracker, session, scope)
        elif scope.kind is Kind.LAYER and not scope.recomputed and position.owner is not None:
            _begin_call(tracker, session, scope, position)
    for count in list(tracker.counts.values()):
        at = tracker.positions.get(count.session.replicas[0])
        _attempt(tracker, count, count.enter, at, tracker.group.stack)


def _begin_block(tracker: EagerTracker, session: TensorFlowSession, block: Scope) -> None:
    """What kind of step it is shows only once the model is called. The first is counted anyway."""
    is_first, session.counting.pending_block = not session.counting.has_seen_block, block
    session.counting.has_seen_block = True
    if is_first and (count := _begin(tracker, session, _WHOLE, None)):
        count.owners.add(block.serial)
        count.is_void = True  # unless it calls the model


def _in_block(
    tracker: EagerTracker,
    session: TensorFlowSession,
    is_training: bool,
    shape: Shape | None,
    is_new: bool = False,
) -> StepCount | None:
    """The first call of the model in a step block."""
    session.counting.pending_block, count = None, tracker.counts.get(session)
    if count is None or count.kind != _WHOLE:
        return _begin(tracker, session, (_WHOLE, is_training), shape, None, is_new)
    count.kind, count.shape, count.batch_shape = (_WHOLE, is_training), shape, shape
    count.is_void = False
    return count


def _begin_call(
    tracker: EagerTracker, session: TensorFlowSession, call: Scope, position: Position
) -> None:
    count, earlier, owner = None, tracker.counts.get(session), position.owner
    assert owner is not None
    if owner is session.counting.pending_block:
        count = _in_block(tracker, session, private_tf.tape_is_active(), call.input_shape)
    elif owner is call:
        part = session.tree.node_of(call.subject()) if call.subject else None
        count = _join_or_begin(
            tracker, session, part, private_tf.tape_is_active(), call.input_shape
        )
    if count:
        count.owners.add(owner.serial)
    if count and count is not earlier:
        count.start_within(position)


@guarded
def end_scope(tracker: EagerTracker, scope: Scope, outputs: Any, failed: bool) -> None:
    """An eager scope has just been left."""
    if failed:
        abandon(tracker)
    for count in list(tracker.counts.values()):
        _attempt(tracker, count, count.leave, scope, outputs)
        if scope.kind is Kind.STEP_BLOCK and scope.serial in count.owners:
            _end(tracker, count)


def abandon(tracker: EagerTracker) -> None:
    """After an exception, unless a step may still catch it. A later step is counted instead."""
    for count in list(tracker.counts.values()):
        position = tracker.positions.get(count.session.replicas[0])
        if position is None or not (position.step or position.attribution.payer.in_model):
            _end(tracker, count, failed=True)


def keras_step(
    tracker: EagerTracker,
    session: TensorFlowSession,
    shape: Shape | None,
    step: Function,
    data: Any,
) -> Any:
    """Run `step(data)`, from within its scope."""
    position = tracker.positions.get(session.replicas[0])
    if not (position and position.owner and position.owner.kind is Kind.RUN):
        return step(data)
    mode = position.owner.mode
    if (count := _begin(tracker, session, mode, shape, mode)) is None:
        return step(data)
    count.owners.add(position.owner.serial)
    failed = True
    try:
        result = step(data)
        failed = False
        return result
    except BaseException as error:
        out_of_memory.note_eager(error, tracker)
        raise
    finally:
        _end(tracker, count, failed)


def function_call(
    tracker: EagerTracker,
    function: Any,
    tensors: Sequence[Any],
    traced: TracedFunction | None,
    stack: Stack,
    run: Callable[[], Any],
) -> Any:
    """Return `run()`, which calls `function`. It is walked first, so its memory is known."""
    adopting = {
        count: ends
        for session in (traced.costed if traced else ())
        if traced and not any(session in scope.untimed for scope in stack)
        for count, ends in _count_for_function(tracker, session, tensors, traced) or ()
    }
    counts = [] if private_tf.is_initializer(function) else list(tracker.counts.values())
    results = [
        _attempt(tracker, each, each.function, function, tensors, stack, each in adopting)
        for each in counts
    ]
    blind = [each for each in counts if each.lacks_batch and each in adopting]
    samples = [_attempt(tracker, each, batch_sizes.samples_seen, each.session) for each in blind]
    outputs = run()
    for count, before in zip(blind, samples, strict=True):
        _attempt(tracker, count, _find_batch, count, before)
    for count, operands in zip(counts, results, strict=True):
        if adopting.get(count):
            _end(tracker, count)
        elif operands:
            _attempt(tracker, count, count.bind, outputs or (), operands)
    return outputs


def _find_batch(count: StepCount, samples_before: float) -> None:
    """The next step is counted with its size, unless that is not all that is missing."""
    session, mode = count.session, count.mode
    has_tried = session.counting.batch_sizes.get(mode) or mode is None
    if has_tried or not batch_sizes.learn_from_run(session, mode, samples_before):
        session.counting.void[count.kind] = _MOST_VOID
        session.complain(_UNKNOWN_BATCH)


@guarded
def _count_for_function(
    tracker: EagerTracker,
    session: TensorFlowSession,
    tensors: Sequence[Any],
    traced: TracedFunction,
) -> list[tuple[StepCount, bool]]:
    """The count that begins or goes on with this call of the model, and whether it ends with it."""
    position = tracker.positions.get(session.replicas[0])
    owner = position.owner if position and position.in_step else None
    in_block = owner is not None and owner is session.counting.pending_block
    fetches = owner is not None and owner.kind is Kind.RUN and not (position and position.step)
    if not session.counting.is_on or (owner and not (in_block or fetches)):
        return []
    batch = (each for each in tensors if each.dtype != tf.resource and each.shape.rank)
    shape = next(map(private_tf.shape_of, batch), None)
    is_new, is_taped = session not in traced.counted_for, private_tf.tape_is_active()
    traced.counted_for.add(session)
    if in_block:
        count = _in_block(tracker, session, is_taped or traced.has_backward, shape, is_new)
    elif owner:
        # `predict` may be called on batches of ever new sizes, so it keeps to the budget.
        is_due = owner.mode != "predict" or session.counts.wants(owner.mode, "resized")
        if owner.mode in session.counting.resized and is_due:
            session.counting.resized.discard(owner.mode)
            is_new = True
        count = _begin(tracker, session, owner.mode, shape, owner.mode, is_new)
    elif traced.has_backward:
        count = _begin(tracker, session, True, shape, None, is_new)
    else:
        count = _join_or_begin(tracker, session, weakref.ref(traced), is_taped, shape, is_new)
    if count and not count.parts[1:]:
        count.batch_shape = None  # the model's own argument says which of these is the batch
    return [(count, fetches or (traced.has_backward and not owner))] if count else []


def _join_or_begin(
    tracker: EagerTracker,
    session: TensorFlowSession,
    part: Hashable,
    is_taped: bool,
    shape: Shape | None,
    is_new: bool = False,
) -> StepCount | None:
    """A call joins the step before, unless that has had its backward pass or the same call."""
    if count := tracker.counts.get(session):
        is_traced = isinstance(
            part, weakref.ref
        )  # so its gradients cannot be told from the first's
        is_waiting = count.kind is True and not (count.has_backward or count.missed_backward)
        is_open = is_waiting or (count.kind is False and not is_taped)
        repeats = is_waiting and is_taped and is_traced and len(count.parts) < _MOST_JOINED
        if is_open and (part not in count.parts or repeats):
            count.parts.append(part)
            _leave_untimed(session)
            return count
        if is_waiting and not is_traced:
            return None
        is_new |= count.missed_backward and not count.has_backward
    if count := _begin(tracker, session, is_taped, shape, None, is_new):
        count.parts.append(part)
    return count


@guarded
def _begin(
    tracker: EagerTracker,
    session: TensorFlowSession,
    kind: Hashable,
    shape: Shape | None,
    mode: Mode | None = None,
    is_new: bool = False,
) -> StepCount | None:
    """None if such a step has been counted. One that `is_new` may run other ops than that."""
    if earlier := tracker.counts.get(session):
        _end(tracker, earlier)
    state = session.counting
    if not (state.is_on and (is_new or mode in state.changed or session.counts.wants(kind, shape))):
        return None
    if state.void[kind] >= _MOST_VOID and not (is_new or mode in state.changed):
        return None
    state.changed.discard(mode)
    count = tracker.counts[session] = StepCount(session, kind, mode, shape)
    session.counting.open[count] = OpenCount(
        partial(_attempt, tracker, count, count.publish, False), partial(_end, tracker, count, True)
    )
    _attempt(tracker, count, _eager_ops.watch, count)
    _leave_untimed(session)
    return count


def _end(tracker: EagerTracker, count: StepCount, failed: bool = False) -> None:
    if tracker.counts.get(count.session) is count:
        del tracker.counts[count.session]
        del count.session.counting.open[count]
        _eager_ops.unwatch(count)
        if not failed:
            _attempt(tracker, count, count.publish, True)


def _leave_untimed(session: TensorFlowSession) -> None:
    for replica in session.replicas:
        replica.journal.signal(Signal.WARM_UP)


def _attempt(tracker: EagerTracker, count: StepCount, action: Function, *args: Any) -> Any:
    """A fault costs the counts from here on, and not the timing."""
    start = time.monotonic()
    try:
        return action(*args)
    except Exception as error:
        log.debug("layerclock: a step could not be counted", exc_info=error)
        count.session.counting.is_on = False
        count.session.complain(
            "A step's work could not be counted. Training and timing are not affected. The cause "
            f"was {type(error).__name__}: {gist(error)}"
        )
        _end(tracker, count, failed=True)
        return None
    finally:
        count.seconds += time.monotonic() - start


class _EagerOps:
    """The hook on every eager op of the process, which is in place while some count is open."""

    def __init__(self) -> None:
        self._lock, self._undo = new_lock(), ExitStack()
        self._counts: set[StepCount] = set()

    def watch(self, count: StepCount) -> None:
        with self._lock:
            if not self._counts:
                private_tf.hook_eager_ops(self._undo, _hear_op)
            self._counts.add(count)

    def unwatch(self, count: StepCount) -> None:
        with self._lock:
            self._counts.discard(count)
            if not self._counts:
                self._undo.close()


_eager_ops = _EagerOps()


def _hear_op(op: str, inputs: Sequence[Any], outputs: Any, attrs: Attrs) -> None:
    tracker = eager_tracker()
    # A trace steps out of its graph to make variables.
    for count in [] if private_tf.is_tracing() else list(tracker.counts.values()):
        payer = count.payer_of(
            tracker.positions.get(count.session.replicas[0]), tracker.group.stack
        )
        _attempt(tracker, count, count.eager_op, payer, op, inputs, outputs, attrs)
