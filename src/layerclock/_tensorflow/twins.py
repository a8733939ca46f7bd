"""Run a traced function as its twin: the same ops, with markers woven between the layers.

The swap happens at the last moment, when the function is executed. All that can be reached from
Python, and so all that is differentiated, saved or converted, stays free of markers.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Hashable, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from layerclock import _core
from layerclock._errors import log
from layerclock._results.sites import EXECUTIONS, Signal
from layerclock._tensorflow import gpus, op_library, private_tf
from layerclock._tensorflow.cursor import EagerCursor, eager_cursor, lane_lent_to_twin
from layerclock._tensorflow.patching import Function
from layerclock._tensorflow.session import Session, Track, guarded, sessions
from layerclock._tensorflow.weave.library import Library
from layerclock._tensorflow.weave.names import in_original_names
from layerclock._tensorflow.weave.weaver import Machine, weave

SEEDED_OPS_RESTART = (
    "The step holds seeded tf.random ops, which TensorFlow restarts from their seed when the step "
    "is compiled anew. To keep one stream, instrument before the first step and remove after the "
    "last, or use keras.random."
)


@dataclass(eq=False)
class _Twin:
    sessions: tuple[Session, ...]
    homes: dict[Track, gpus.Gpu | None]  # empty on a machine without a GPU
    functions: Sequence[Any] = ()  # its callees, then itself; none where the original must run
    has_run: bool = False


@dataclass
class _Family:
    """What is known of one traced function. It does not keep the function alive."""

    has_labels: bool
    layers: set[int]  # the ids of all that it calls
    twins: dict[Hashable, _Twin] = field(default_factory=dict)
    checked: Session | None = None  # the newest when it was last checked for being stale


_families: weakref.WeakKeyDictionary[Any, dict[bytes, _Family]] = weakref.WeakKeyDictionary()
_weaving = threading.RLock()


def install(undo: ExitStack) -> None:
    private_tf.hook_function_calls(undo, _call_function)
    undo.callback(_families.clear)


def discard(session: Session) -> None:
    """Free the twins that were woven for `session`."""
    for families in list(_families.values()):
        for family in list(families.values()):
            twins, family.checked = list(family.twins.items()), None
            family.twins = {key: twin for key, twin in twins if session not in twin.sessions}


def _call_function(original: Function, function: Any, *tensors: Any) -> Any:
    if not private_tf.executing_eagerly():
        return original(function, *tensors)
    cursor = eager_cursor()
    twin = _twin_for(function, tensors, cursor)
    if twin is None or not twin.functions:
        return original(function, *tensors)

    position, token = _core.position(), cursor.token
    lending = cursor.gpu_pen.lending(twin.homes) if cursor.gpu_pen else nullcontext()
    try:
        with lending, lane_lent_to_twin():
            outputs = private_tf.execute_instead(
                function, twin.functions[-1], [*tensors, token], in_original_names
            )
    except BaseException as error:
        refused = isinstance(error, tf.errors.OpError) and not twin.has_run
        if not refused or _markers_fired(position, cursor.lane):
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
def _twin_for(function: Any, tensors: Sequence[Any], cursor: EagerCursor) -> _Twin | None:
    graph = private_tf.traced_graph(function)
    if graph is None:
        return None
    families = _families.get(graph) or _families.setdefault(graph, {})
    family = families.get(function.name)
    if family is None:
        family = families[function.name] = _Family(*Library(function).survey())
        for track in cursor.standings:
            track.journal.signal(Signal.WARM_UP)  # it has most likely just been traced
    if family.checked is not (newest := next(reversed(sessions.values()), None)):
        family.checked = newest
        if not any(at.layers for at in cursor.standings.values()):  # else a row has its time
            _complain_if_stale(graph, tensors, family)
    if not family.has_labels:
        return None

    called = [s for model, s in list(sessions.items()) if model in family.layers and not s.stopped]
    involved = tuple(dict.fromkeys([*(t.session for t in cursor.standings), *called]))
    homes = {t: gpus.home_of(t) for s in involved for t in s.tracks} if cursor.gpu_pen else {}
    key = (
        tuple(called),
        tuple(homes.values()),
        *(
            (track, at.owner and at.owner.kind, at.step is None, at.payer, at.branch, at.sealed)
            for track, at in cursor.standings.items()
        ),
    )
    twin = family.twins.get(key)
    if twin is None:
        with _weaving:
            twin = family.twins.get(key) or _weave(_Twin(involved, homes), function, cursor, family)
            family.twins[key] = twin
    return twin


def _weave(twin: _Twin, function: Any, cursor: EagerCursor, family: _Family) -> _Twin:
    involved = twin.sessions
    if not involved:
        return twin
    try:
        library = Library(function)
        machine = Machine(has_gpu=bool(twin.homes), expects_gpu=any(twin.homes.values()))
        definitions = weave(library, function.name.decode(), cursor.visit.place, machine)
        if machine.has_gpu:
            nodes = (node for each in definitions for node in each.node_def)
            gpus.name_streams({node.device for node in nodes if node.op == op_library.MARKER})
        twin.functions = [private_tf.register(each, function) for each in definitions]
    except Exception as error:
        _give_up(twin, error)
    if twin.functions:
        for track in (track for session in involved for track in session.tracks):
            track.journal.signal(Signal.WARM_UP)
        for session in involved if library.has_seeded_ops() else ():
            session.has_seeded_ops = True
            if session.replaced_step_functions or family.twins:
                session.complain(SEEDED_OPS_RESTART)
    return twin


def _complain_if_stale(graph: Any, tensors: Sequence[Any], family: _Family) -> None:
    """A trace from before `instrument` has no labels. Its use of the weights gives it away."""
    handles = {id(tensor) for tensor in tensors if tensor.dtype == tf.resource}
    for session in list(sessions.values()) if handles else ():
        if (
            private_tf.traced_before(graph, session.trace_count)
            and family.layers.isdisjoint(map(id, session.tree.members()))
            and not handles.isdisjoint(map(id, private_tf.handles_of(session.tree.weights())))
        ):
            session.complain(
                f"The tf.function {graph.name!r} was traced before instrument(), so the layers in "
                "it are not timed. Create it again after instrument()."
            )


def _markers_fired(since: int, lane: int) -> bool:
    """Every op of a twin that has an effect comes after its first marker."""
    records, _, lost = _core.read(since)
    from_markers = records["source"] != EXECUTIONS.index("eager")
    return bool(lost or (from_markers & (records["lane"] == lane)).any())


def _abort_steps_begun_in(twin: _Twin, cursor: EagerCursor) -> None:
    for track in (track for session in twin.sessions for track in session.tracks):
        if track not in cursor.standings:  # the others end when the exception leaves them
            track.journal.signal(Signal.ABORT, cursor.lane)


def _give_up(twin: _Twin, error: BaseException) -> None:
    twin.functions = ()
    log.debug("layerclock: a function could not be marked", exc_info=error)
    reason = " ".join(str(error).split())[:300]
    for session in twin.sessions:
        session.complain(
            "A compiled function runs without markers, so the layers in it are not timed. "
            f"Training is not affected. The cause was {type(error).__name__}: {reason}"
        )
