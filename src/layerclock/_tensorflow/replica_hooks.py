"""Follow a mirrored strategy into its replicas.

Each replica runs in a thread of its own, but the threads take turns. So they share one cursor, and
each puts it back where it was whenever its turn comes.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from layerclock._patching import Function
from layerclock._tensorflow import op_labels, private_tf
from layerclock._tensorflow.cursor import Cursor, EagerCursor, adopting, current_cursor
from layerclock._tensorflow.frames import Frame, Kind, Place, Visit
from layerclock._tensorflow.scopes import Inside


def install(undo: ExitStack) -> None:
    private_tf.hook_replicas(undo, _call_for_each_replica, _merge_call)


def _start_at(cursor: Cursor, place: Place, within: tuple[int, ...]) -> None:
    cursor.within, cursor.backward_pass = within, None
    cursor.move(Visit.next(place, within))


@contextmanager
def _giving_turn_away(cursor: Cursor) -> Iterator[None]:
    place, within, backward_pass = cursor.visit.place, cursor.within, cursor.backward_pass
    try:
        yield
    finally:
        _start_at(cursor, place, within)
        cursor.backward_pass = backward_pass


def _call_for_each_replica(
    original: Function, strategy: Any, function: Function, *rest: Any
) -> Any:
    cursor = current_cursor()
    place, within = cursor.visit.place, cursor.within
    devices = tuple(strategy.extended.worker_devices)

    def in_replica(*args: Any, **kwargs: Any) -> Any:
        frame = Frame(Kind.REPLICA, replica=private_tf.replica_of_this_thread(), devices=devices)
        with adopting(cursor):
            _start_at(cursor, place, within)
            with Inside(frame):
                return function(*args, **kwargs)

    # The threads share this one's op callbacks, so none of them may be the one to remove ours.
    labelling = isinstance(cursor, EagerCursor) and op_labels.start_labelling_eager_ops()
    try:
        with _giving_turn_away(cursor):
            return original(strategy, in_replica, *rest)
    finally:
        if labelling:
            op_labels.stop_labelling_eager_ops()


def _merge_call(original: Function, context: Any, function: Function, *rest: Any) -> Any:
    cursor = current_cursor()
    place, within = _shared_place(cursor.visit.place), cursor.within

    def for_all_replicas(*args: Any, **kwargs: Any) -> Any:
        _start_at(cursor, place, within)
        return function(*args, **kwargs)

    with _giving_turn_away(cursor):
        return original(context, for_all_replicas, *rest)


def _shared_place(place: Place) -> Place:
    """Merged work keeps its phase. What a layer asks for, such as its statistics, is `reduce`."""
    start = next((i for i, frame in enumerate(place) if frame.kind is Kind.REPLICA), len(place))
    inner = place[start:]
    if any(frame.kind is Kind.LAYER for frame in inner):
        return (*place[:start], Frame(Kind.PHASE, phase="reduce"))
    return (*place[:start], *(frame for frame in inner if frame.kind in (Kind.PHASE, Kind.GROUP)))
