"""What is known of each traced function, and the twins that have been woven from it."""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from layerclock._results.sites import Signal
from layerclock._tensorflow import private_tf
from layerclock._tensorflow.cursor import EagerCursor
from layerclock._tensorflow.frames import Kind
from layerclock._tensorflow.gpus import Gpu
from layerclock._tensorflow.session import Session, Track, guarded, sessions
from layerclock._tensorflow.weave.batch_copies import is_copied
from layerclock._tensorflow.weave.dataflow import size_of
from layerclock._tensorflow.weave.library import Library, flag


@dataclass(eq=False)
class Twin:
    sessions: tuple[Session, ...]
    homes: dict[Track, Gpu | None]  # empty on a machine without a GPU
    on_host: tuple[int, ...]  # the positions of the arguments that its graph copies to a GPU
    functions: Sequence[Any] = ()  # its callees, then itself; none where the original must run
    has_run: bool = False


class Family:
    """It does not keep the function alive."""

    def __init__(self, function: Any) -> None:
        library = Library(function)
        frames = library.frames()
        self.has_labels = bool(frames)
        self.has_backward = any(frame.backward for frame in frames)
        self.has_seeded_ops = self.has_labels and library.has_seeded_ops()
        self.layers = {id(frame.subject()) for frame in frames if frame.subject}  # all it calls
        self.started = {  # those whose forward pass it holds
            id(frame.subject())
            for frame in frames
            if frame.subject and frame.kind is Kind.LAYER
            if not (frame.backward or frame.recomputed)
        }
        definition = library.definition(function.name.decode())
        self.is_compiled = flag(definition, "_XlaMustCompile")
        self.batch_arguments = [  # those that would be copied to a GPU
            index
            for index, tensor in enumerate(private_tf.traced_graph(function).inputs)
            if is_copied(tensor.dtype, size_of(tensor))
        ]
        self.twins: dict[Hashable, Twin] = {}
        self.called: tuple[Session, ...] = ()
        self.checked: Session | None = None  # the newest when `called` was worked out


_families: weakref.WeakKeyDictionary[Any, dict[bytes, Family]] = weakref.WeakKeyDictionary()


def clear() -> None:
    _families.clear()


def discard(session: Session) -> None:
    """Free the twins that were woven for `session`."""
    for families in list(_families.values()):
        for family in list(families.values()):
            twins, family.checked, family.called = list(family.twins.items()), None, ()
            family.twins = {key: twin for key, twin in twins if session not in twin.sessions}


@guarded
def family_of(function: Any, tensors: Sequence[Any], cursor: EagerCursor) -> Family | None:
    """None for a function that has no labels."""
    graph = private_tf.traced_graph(function)
    if graph is None:
        return None
    families = _families.get(graph) or _families.setdefault(graph, {})
    family = families.get(function.name)
    if family is None:
        family = families[function.name] = Family(function)
        untimed = (s for frame in cursor.visit.place for s in frame.untimed)
        for track in (*cursor.standings, *(session.tracks[0] for session in untimed)):
            track.journal.signal(Signal.WARM_UP)  # it has most likely just been traced
    if family.checked is not (newest := next(reversed(sessions.values()), None)):
        family.checked = newest
        family.called = tuple(s for model, s in list(sessions.items()) if model in family.layers)
        if not any(at.layers for at in cursor.standings.values()):  # else a row has its time
            _complain_if_stale(graph, tensors, family)
    return family if family.has_labels else None


def _complain_if_stale(graph: Any, tensors: Sequence[Any], family: Family) -> None:
    """A trace from before `instrument` has no labels. Its use of the weights gives it away."""
    handles = {id(tensor) for tensor in tensors if tensor.dtype == tf.resource}
    for session in list(sessions.values()) if handles else ():
        if (
            private_tf.traced_before(graph, session.trace_count)
            and family.layers.isdisjoint(map(id, session.tree.members()))
            and not handles.isdisjoint(map(id, private_tf.handles_of(session.weights())))
        ):
            session.complain(
                f"The tf.function {graph.name!r} was traced before instrument(), so the layers in "
                "it are not timed. Create it again after instrument()."
            )
