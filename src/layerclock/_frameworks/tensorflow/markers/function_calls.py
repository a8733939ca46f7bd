"""Run a marked copy of a traced function: the same ops, with markers between the layers.

The swap happens at the last moment, when the function is executed. All that can be reached from
Python, and so all that is differentiated, saved or converted, stays free of markers.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import tensorflow as tf

from layerclock import _core
from layerclock._errors import gist, log
from layerclock._frameworks.patching import Function, patch_all
from layerclock._frameworks.tensorflow import gpus, private_tf
from layerclock._frameworks.tensorflow.costs import counting, out_of_memory
from layerclock._frameworks.tensorflow.hooks import batch_copies
from layerclock._frameworks.tensorflow.hooks.scopes import mode_by_tape
from layerclock._frameworks.tensorflow.hooks.trackers import (
    EagerTracker,
    eager_tracker,
    with_fresh_tracker,
)
from layerclock._frameworks.tensorflow.markers import fusing, preflight, traced_functions
from layerclock._frameworks.tensorflow.markers.insertion import Machine, insert_markers
from layerclock._frameworks.tensorflow.markers.library import FunctionLibrary
from layerclock._frameworks.tensorflow.markers.names import in_original_names
from layerclock._frameworks.tensorflow.markers.traced_functions import (
    NO_CALL,
    MarkedFunction,
    TracedFunction,
)
from layerclock._frameworks.tensorflow.op import compiler_hook, op_library
from layerclock._frameworks.tensorflow.session import locate
from layerclock._locks import run_if_free
from layerclock._model.records import EXECUTIONS, Execution, Signal
from layerclock._runtime import sampling
from layerclock._runtime.registry import guarded
from layerclock._runtime.scopes import Kind, Scope, Stack
from layerclock._runtime.session import Session

SEEDED_OPS_RESTART = (
    "The step holds seeded tf.random ops, which TensorFlow restarts from their seed when the step "
    "is compiled anew. To keep one stream, instrument before the first step and remove after the "
    "last, or use keras.random."
)

_NO_EFFECT = "Training is not affected."
_BATCH_LOST = "The batch that it had fetched by then is skipped."


def install(undo: ExitStack) -> None:
    patch_all(undo, private_tf.FUNCTION_CALLS, _call_function)
    undo.callback(TracedFunction.by_graph.clear)


def _call_function(original: Function, function: Any, *tensors: Any) -> Any:
    if not private_tf.executing_eagerly():
        return original(function, *tensors)
    tracker = eager_tracker()
    try:
        return _call_eagerly(original, function, tensors, tracker)
    except BaseException as error:
        out_of_memory.note_traced(error, tracker, function)
        counting.abandon(tracker)
        raise


def _call_eagerly(
    original: Function, function: Any, tensors: Sequence[Any], tracker: EagerTracker
) -> Any:
    traced = traced_functions.traced_function_of(function, tensors, tracker)
    if traced is None and tracker.counts:
        run = partial(original, function, *tensors)
        return counting.function_call(tracker, function, tensors, None, tracker.group.stack, run)
    if traced is None:
        return original(function, *tensors)
    alone = traced.called[0] if len(traced.called) == 1 else None
    if alone and tracker.group is alone.untimed_group and not traced.has_seeded_ops:
        return original(function, *tensors)
    call = _Call(original, function, tensors, traced, tracker)
    for session in traced.called:
        if sampling.is_undecided(session, tracker):
            return _call_as_step(call)
    return _call(call, tracker.group.stack)


class _Call(NamedTuple):
    original: Function
    function: Any
    tensors: Sequence[Any]
    traced: TracedFunction
    tracker: EagerTracker


def _call_as_step(call: _Call) -> Any:
    """In the user's own loop, `every` counts the calls of a function that calls the model."""
    _, function, _, traced, tracker = call
    mode = "train" if traced.has_backward else mode_by_tape()
    with sampling.Sample(
        tracker, scope := Scope(Kind.UNTIMED), traced.started, function.name, mode
    ):
        outputs = _call(call, (*tracker.group.stack, scope))
    if traced.has_backward:
        sampling.passed_backward(tracker)
    tracker.untimed_call = (function.name.decode(), scope) if scope.untimed else None
    return outputs


def _call(call: _Call, stack: Stack) -> Any:
    _, function, tensors, traced, tracker = call
    if traced.costed or tracker.counts:
        run = partial(_call_marked, call, stack)
        return counting.function_call(tracker, function, tensors, traced, stack, run)
    return _call_marked(call, stack)


def _call_marked(call: _Call, stack: Stack) -> Any:
    original, function, tensors, traced, tracker = call
    last_stack, marked, off = traced.last_call
    if stack is not last_stack:
        untimed = {session for scope in stack for session in scope.untimed}
        marked = _marked_for(call, stack, untimed)
        off = marked is not None and untimed.issuperset(marked.sessions)
        if marked and stack and not tracker.sees_gpus:  # there it also depends on the arguments
            traced.last_call = stack, marked, off
    if marked is None or not marked.functions:
        return original(function, *tensors)
    if marked.one_at_a_time is None:
        return _run(call, stack, marked, off)
    outputs: list[Any] = []
    is_free = run_if_free(
        marked.one_at_a_time, lambda: outputs.append(_run(call, stack, marked, off))
    )
    return outputs[0] if is_free else original(function, *tensors)


def _run(call: _Call, stack: Stack, marked: MarkedFunction, off: bool) -> Any:
    original, function, tensors, traced, tracker = call
    first_record = _core.position()
    if tracker.sees_gpus and traced.is_compiled and not off:
        batch_copies.wait_for([tensors[i] for i in traced.batch_arguments], marked.sessions[0])
    elif marked.on_host and not off:
        batch_copies.begin_in_graph(tracker)
    token = tracker.off_token if off else tracker.token
    arguments = (function, marked.functions[-1], [*tensors, token], in_original_names)
    try:
        if tracker.sees_gpus:
            with tracker.assigning(marked.homes, off):
                outputs = with_fresh_tracker(private_tf.execute_instead, *arguments)
        else:
            outputs = with_fresh_tracker(private_tf.execute_instead, *arguments)
    except BaseException as error:
        refused = isinstance(error, tf.errors.OpError) and not (marked.has_run or off)
        # XLA has by then freed the variables that it updates in place, so a second run would crash.
        refused &= not (
            traced.holds_compiled and isinstance(error, tf.errors.ResourceExhaustedError)
        )
        fired = _markers_fired(first_record, tracker.thread_id) if refused else set()
        lost_batch = refused and fired == {"graph"} and _only_fetched_a_batch(error, stack)
        if not (lost_batch or (refused and not fired)):
            _abort_steps_begun_in(marked, tracker)
            raise
        refusal = error
    else:
        marked.has_run = True
        if marked.programs and marked.reviewed != compiler_hook.compilations:
            traced.last_call = NO_CALL
            fusing.review(marked, traced)
        tracker.collect_if_between_steps()
        return outputs

    # Nothing has run yet. If the original fails too, the fault is the user's, and so is the error.
    outputs = original(function, *tensors)
    if marked.programs and not lost_batch:
        traced.last_call = NO_CALL
        fusing.keep_apart(marked, traced, refusal)
    else:
        _give_up(marked, refusal, _BATCH_LOST if lost_batch else _NO_EFFECT)
    return outputs


@guarded
def _marked_for(call: _Call, stack: Stack, untimed: set[Session]) -> MarkedFunction | None:
    _, function, tensors, traced, tracker = call
    positions = tracker.positions
    if untimed and traced.has_seeded_ops:
        # Two kernels with one seed would give the same numbers twice, so one copy runs all steps.
        stack = tuple(replace(scope, untimed=()) for scope in stack)
        positions, untimed = locate(stack), set()
    elif untimed:
        positions = locate(stack)
    called = [s for s in traced.called if not (s.stopped or s in untimed)]
    involved: tuple[Any, ...] = tuple(
        dict.fromkeys([*(each.session for each in positions), *called])
    )
    if not involved:
        return None
    homes = {r: gpus.home_of(r) for s in involved for r in s.replicas} if tracker.sees_gpus else {}
    copied_by_graph = (
        traced.batch_arguments if any(homes.values()) and not traced.is_compiled else ()
    )
    on_host = tuple(i for i in copied_by_graph if batch_copies.is_on_host(tensors[i]))
    at = ((p.owner and p.owner.kind, p.step is None, p.attribution) for p in positions.values())
    key = (involved, traced.must_stay_apart, on_host, *homes.values(), *at)
    marked = traced.copies.get(key)
    if marked is None:
        with TracedFunction.marking:
            marked = traced.copies.get(key) or _mark(
                MarkedFunction(involved, homes, on_host), function, traced, stack
            )
            traced.add_copy(key, marked)
    return marked


def _mark(
    marked: MarkedFunction, function: Any, traced: TracedFunction, stack: Stack
) -> MarkedFunction:
    try:
        machine = Machine(has_gpu=bool(marked.homes), expects_gpu=any(marked.homes.values()))
        library, name = FunctionLibrary(function), function.name.decode()
        fused = fusing.is_wanted(marked, traced)
        definitions, marked.programs = insert_markers(
            library, name, stack, machine, fused, marked.on_host
        )
        if machine.has_gpu:
            nodes = (node for each in definitions for node in each.node_def)
            gpus.name_streams({node.device for node in nodes if node.op == op_library.MARKER})
        marked.functions = [private_tf.register(each, function) for each in definitions]
        if not marked.programs:
            preflight.check(library, definitions)
    except Exception as error:
        _give_up(marked, error)
    if marked.functions:
        for replica in (replica for session in marked.sessions for replica in session.replicas):
            replica.journal.signal(Signal.WARM_UP)
        for session in marked.sessions if traced.has_seeded_ops else ():
            session.has_seeded_ops, session.can_measure_overhead = True, False
            if session.renewed_step_functions or traced.copies:
                session.complain(SEEDED_OPS_RESTART)
    return marked


def _markers_fired(since: int, thread_id: int) -> set[Execution]:
    """The executions in which markers ran. If none did, no op has had an effect either."""
    records, _, lost = _core.read(since)
    executions = records["execution"][records["thread_id"] == thread_id].tolist()
    return set(EXECUTIONS if lost else map(EXECUTIONS.__getitem__, executions)) - {"eager"}


def _only_fetched_a_batch(error: BaseException, stack: Stack) -> bool:
    """Keras may fetch a batch in a graph, and only then have XLA compile the step for it."""
    in_keras_loop = bool(stack) and stack[-1].kind is Kind.RUN
    return (
        in_keras_loop and "tf2xla conversion failed" in str(error) and "layerclock/" in str(error)
    )


def _abort_steps_begun_in(marked: MarkedFunction, tracker: EagerTracker) -> None:
    for replica in (replica for session in marked.sessions for replica in session.replicas):
        if replica not in tracker.positions:  # the others end when the exception leaves them
            replica.journal.signal(Signal.ABORT, tracker.thread_id)


def _give_up(marked: MarkedFunction, error: BaseException, effect: str = _NO_EFFECT) -> None:
    marked.functions = ()
    log.debug("layerclock: a function could not be marked", exc_info=error)
    for session in marked.sessions:
        session.complain(
            "A compiled function runs without markers, so the layers in it are not timed. "
            f"{effect} The cause was {type(error).__name__}: {gist(error)}"
        )
