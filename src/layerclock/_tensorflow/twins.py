"""Run a traced function as its twin: the same ops, with markers woven between the layers.

The swap happens at the last moment, when the function is executed. All that can be reached from
Python, and so all that is differentiated, saved or converted, stays free of markers.
"""

from __future__ import annotations

import threading
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import tensorflow as tf

from layerclock import _core
from layerclock._errors import gist, log
from layerclock._patching import Function
from layerclock._results.sites import EXECUTIONS, Execution, Signal
from layerclock._tensorflow import batch_copies, families, gpus, op_library, private_tf, turns
from layerclock._tensorflow.cursor import EagerCursor, eager_cursor, lend_lane_to_twin
from layerclock._tensorflow.families import Family, Twin
from layerclock._tensorflow.frames import Frame, Kind, Place
from layerclock._tensorflow.session import Session, guarded, locate
from layerclock._tensorflow.weave.library import Library
from layerclock._tensorflow.weave.names import in_original_names
from layerclock._tensorflow.weave.weaver import Machine, weave

SEEDED_OPS_RESTART = (
    "The step holds seeded tf.random ops, which TensorFlow restarts from their seed when the step "
    "is compiled anew. To keep one stream, instrument before the first step and remove after the "
    "last, or use keras.random."
)

_BATCH_LOST = (
    "XLA refused the markers of a step whose batch had been fetched. That batch is skipped."
)

_weaving = threading.RLock()


def install(undo: ExitStack) -> None:
    private_tf.hook_function_calls(undo, _call_function)
    undo.callback(families.clear)


def _call_function(original: Function, function: Any, *tensors: Any) -> Any:
    if not private_tf.executing_eagerly():
        return original(function, *tensors)
    cursor = eager_cursor()
    family = families.family_of(function, tensors, cursor)
    if family is None:
        return original(function, *tensors)
    alone = family.called[0] if len(family.called) == 1 else None
    if alone and cursor.visit is alone.untimed_visit and not family.has_seeded_ops:
        return original(function, *tensors)
    for session in family.called:
        if turns.needs_turn(session, cursor):
            return _call_as_step(original, function, tensors, family, cursor)
    return _call(original, function, tensors, family, cursor, cursor.visit.place)


def _call_as_step(
    original: Function, function: Any, tensors: Sequence[Any], family: Family, cursor: EagerCursor
) -> Any:
    """In the user's own loop, `every` counts the calls of a function that calls the model."""
    starting = [s for s in family.called if id(s.tree.root.layer()) in family.started]
    mode = "train" if family.has_backward else turns.mode_by_tape()
    taken, failed = turns.Turns(starting, cursor, function.name, mode), True
    frame = Frame(Kind.UNTIMED, untimed=taken.untimed)
    taken.begin()
    try:
        outputs = _call(original, function, tensors, family, cursor, (*cursor.visit.place, frame))
        failed = False
    finally:
        taken.end(failed)
    if family.has_backward:
        turns.passed_backward(cursor)
    cursor.untimed_call = (function.name.decode(), frame) if taken.untimed else None
    return outputs


def _call(
    original: Function,
    function: Any,
    tensors: Sequence[Any],
    family: Family,
    cursor: EagerCursor,
    place: Place,
) -> Any:
    untimed = {session for frame in place for session in frame.untimed}
    twin = _twin_for(function, tensors, family, cursor, place, untimed)
    if twin is None or not twin.functions:
        return original(function, *tensors)

    position, off = _core.position(), untimed.issuperset(twin.sessions)
    if cursor.gpu_pen and family.is_compiled and not off:
        batch_copies.wait_for([tensors[i] for i in family.batch_arguments], twin.sessions[0])
    elif twin.on_host and not off:
        batch_copies.begin_in_graph(cursor)
    token = cursor.off_token if off else cursor.token
    arguments = (function, twin.functions[-1], [*tensors, token], in_original_names)
    try:
        if cursor.gpu_pen:
            with cursor.gpu_pen.lending(twin.homes, off):
                outputs = lend_lane_to_twin(private_tf.execute_instead, *arguments)
        else:
            outputs = lend_lane_to_twin(private_tf.execute_instead, *arguments)
    except BaseException as error:
        refused = isinstance(error, tf.errors.OpError) and not (twin.has_run or off)
        fired = _markers_fired(position, cursor.lane) if refused else set()
        if refused and fired == {"graph"} and _only_fetched_a_batch(error, place):
            for session in twin.sessions:
                session.complain(_BATCH_LOST)
        elif not refused or fired:
            _abort_steps_begun_in(twin, cursor)
            raise
        refusal = error
    else:
        twin.has_run = True
        cursor.collect_if_between_steps()
        return outputs

    # Nothing has run yet. If the original fails too, the fault is the user's, and so is the error.
    outputs = original(function, *tensors)
    _give_up(twin, refusal)
    return outputs


@guarded
def _twin_for(
    function: Any,
    tensors: Sequence[Any],
    family: Family,
    cursor: EagerCursor,
    place: Place,
    untimed: set[Session],
) -> Twin | None:
    standings = cursor.standings
    if untimed and family.has_seeded_ops:
        # Two kernels with one seed would give the same numbers twice, so one twin runs all steps.
        place = tuple(replace(frame, untimed=()) for frame in place)
        standings, untimed = locate(place), set()
    elif untimed:
        standings = locate(place)
    called = [s for s in family.called if not (s.stopped or s in untimed)]
    involved = tuple(dict.fromkeys([*(track.session for track in standings), *called]))
    if not involved:
        return None
    homes = {t: gpus.home_of(t) for s in involved for t in s.tracks} if cursor.gpu_pen else {}
    copied_by_graph = (
        family.batch_arguments if any(homes.values()) and not family.is_compiled else ()
    )
    on_host = tuple(i for i in copied_by_graph if batch_copies.is_on_host(tensors[i]))
    key = (
        involved,
        on_host,
        *homes.values(),
        *(
            (track, at.owner and at.owner.kind, at.step is None, at.payer, at.branch, at.sealed)
            for track, at in standings.items()
        ),
    )
    twin = family.twins.get(key)
    if twin is None:
        with _weaving:
            twin = family.twins.get(key) or _weave(
                Twin(involved, homes, on_host), function, family, place
            )
            family.twins[key] = twin
    return twin


def _weave(twin: Twin, function: Any, family: Family, place: Place) -> Twin:
    try:
        machine = Machine(has_gpu=bool(twin.homes), expects_gpu=any(twin.homes.values()))
        definitions = weave(Library(function), function.name.decode(), place, machine, twin.on_host)
        if machine.has_gpu:
            nodes = (node for each in definitions for node in each.node_def)
            gpus.name_streams({node.device for node in nodes if node.op == op_library.MARKER})
        twin.functions = [private_tf.register(each, function) for each in definitions]
    except Exception as error:
        _give_up(twin, error)
    if twin.functions:
        for track in (track for session in twin.sessions for track in session.tracks):
            track.journal.signal(Signal.WARM_UP)
        for session in twin.sessions if family.has_seeded_ops else ():
            session.has_seeded_ops = True
            if session.replaced_step_functions or family.twins:
                session.complain(SEEDED_OPS_RESTART)
    return twin


def _markers_fired(since: int, lane: int) -> set[Execution]:
    """Where some did. Every op of a twin that has an effect comes after its first marker."""
    records, _, lost = _core.read(since)
    sources = records["source"][records["lane"] == lane].tolist()
    return set(EXECUTIONS if lost else map(EXECUTIONS.__getitem__, sources)) - {"eager"}


def _only_fetched_a_batch(error: BaseException, place: Place) -> bool:
    """Keras may fetch a batch in a graph, and only then have XLA compile the step for it."""
    in_keras_loop = bool(place) and place[-1].kind is Kind.RUN
    return (
        in_keras_loop and "tf2xla conversion failed" in str(error) and "layerclock/" in str(error)
    )


def _abort_steps_begun_in(twin: Twin, cursor: EagerCursor) -> None:
    for track in (track for session in twin.sessions for track in session.tracks):
        if track not in cursor.standings:  # the others end when the exception leaves them
            track.journal.signal(Signal.ABORT, cursor.lane)


def _give_up(twin: Twin, error: BaseException) -> None:
    twin.functions = ()
    log.debug("layerclock: a function could not be marked", exc_info=error)
    for session in twin.sessions:
        session.complain(
            "A compiled function runs without markers, so the layers in it are not timed. "
            f"Training is not affected. The cause was {type(error).__name__}: {gist(error)}"
        )
