"""Enter and leave a frame, as a `with` block."""

from __future__ import annotations

import weakref
from types import TracebackType
from typing import Any

import tensorflow as tf

from layerclock._results.sites import Shape, Signal
from layerclock._tensorflow import batch_copies, flavours, op_labels, private_tf
from layerclock._tensorflow.cursor import EagerCursor, current_cursor, eager_cursor
from layerclock._tensorflow.frames import Frame, Kind, Place, Visit
from layerclock._tensorflow.session import guarded, sessions
from layerclock._tensorflow.turns import Turns, mode_by_tape

# The kinds of frame whose own eager ops may be differentiated later.
_DIFFERENTIABLE = (Kind.LAYER, Kind.PHASE, Kind.REGION)


class Inside:
    """Charges the ops of its block to `frame`, and their gradients too. With None, does nothing."""

    __slots__ = ("_cursor", "_frame", "_labels_ops", "_outer", "_visit")

    def __init__(self, frame: Frame | None) -> None:
        self._frame = frame

    def __enter__(self) -> Any:
        if (frame := self._frame) is None:
            return self
        cursor = self._cursor = current_cursor()
        self._outer, self._labels_ops = cursor.visit.place, False
        try:
            if frame.kind in _DIFFERENTIABLE and isinstance(cursor, EagerCursor):
                self._labels_ops = op_labels.start_labelling_eager_ops()
            self._visit = Visit.next((*self._outer, frame), cursor.within, enters=True)
            cursor.move(self._visit)
        except BaseException as error:  # Ctrl-C must not leave the cursor inside
            self.__exit__(type(error), error, None)
            raise
        return self

    def __exit__(
        self, kind: type[BaseException] | None, _: BaseException | None, __: TracebackType | None
    ) -> None:
        if self._frame is not None:
            self._cursor.move(Visit.next(self._outer, self._cursor.within), kind is not None)
            if self._labels_ops:
                op_labels.stop_labelling_eager_ops()


class StepStart(Inside):
    """A frame that may start a step of the user's own loop, which `every` may leave out."""

    __slots__ = ("_turns",)

    def __enter__(self) -> Any:
        self._turns = _take_turns(self._frame) if self._frame else None
        return super().__enter__()

    def __exit__(
        self, kind: type[BaseException] | None, _: BaseException | None, __: TracebackType | None
    ) -> None:
        super().__exit__(kind, _, __)
        if self._turns:
            self._turns.end(failed=kind is not None)


@guarded
def _take_turns(frame: Frame) -> Turns | None:
    if frame.subject is None:
        starting = list(sessions.values())
    elif session := sessions.get(id(frame.subject())):
        starting = [session]
    else:
        return None
    if not isinstance(cursor := current_cursor(), EagerCursor):
        return None
    if frame.recomputed:
        frame.untimed = tuple(cursor.skipping)
        return None
    turns = Turns(starting, cursor, frame.kind, mode_by_tape() if frame.subject else None)
    frame.untimed = turns.untimed
    turns.begin()
    return turns


class LayerCall(StepStart):
    """The call of a layer or a module. The block sets `outputs`."""

    __slots__ = ("outputs",)

    def __init__(self, layer: Any, args: Any, kwargs: Any) -> None:
        self._frame = _frame_for(layer, args, kwargs)
        self.outputs: Any = None

    def __exit__(
        self, kind: type[BaseException] | None, _: BaseException | None, __: TracebackType | None
    ) -> None:
        try:
            if self._frame is not None and kind is None:
                self._note_outputs(self._frame)
        finally:
            super().__exit__(kind, _, __)

    @guarded
    def _note_outputs(self, frame: Frame) -> None:
        values = [self.outputs] if tf.is_tensor(self.outputs) else tf.nest.flatten(self.outputs)
        shapes = tuple(map(_shape, values))
        frame.output_shape = shapes[0] if len(shapes) == 1 else shapes
        self._cursor.produced(self._visit, values)


class Region(Inside):
    """Outside any step, a region goes to the model called last, or failing that, next."""

    def __init__(self, name: str) -> None:
        self._frame = Frame(Kind.REGION, name=name)

    def __enter__(self) -> Any:
        assert self._frame is not None
        cursor = current_cursor()
        newest = next((session.tree.root.layer for session in reversed(sessions.values())), None)
        self._frame.subject = cursor.last_model or eager_cursor().last_model or newest
        if cursor.last_model is None and not isinstance(cursor, EagerCursor):
            cursor.early_regions.append(self._frame)
        return super().__enter__()


@guarded
def _frame_for(layer: Any, args: Any, kwargs: Any) -> Frame | None:
    """None for a call that concerns no instrumented model.

    While tracing that cannot be known yet, as the function may later be called from anywhere.
    """
    cursor = current_cursor()
    session = sessions.get(id(layer))
    if session is None and isinstance(cursor, EagerCursor) and not cursor.standings:
        return None
    if (flavour := flavours.of(layer)) and flavour.is_symbolic(args, kwargs):
        return None
    if isinstance(cursor, EagerCursor) and not getattr(layer, "built", True):
        for track in (*cursor.standings, *(session.tracks if session else ())):
            track.journal.signal(Signal.WARM_UP)
    if any(frame.kind is Kind.VECTORISED for frame in cursor.visit.place):
        for each in list(sessions.values()):
            each.tree.explain(layer, "inside tf.vectorized_map, its time goes to its caller")
        if session is not None:
            session.complain("Calls of the model inside tf.vectorized_map are not timed.")
        return None
    frame = Frame(Kind.LAYER, weakref.ref(layer), recomputed=bool(cursor.within))
    if session is not None:
        if isinstance(cursor, EagerCursor) and _reads_batch_eagerly(layer, cursor.visit.place):
            batch_copies.wait_for((args, kwargs), session)
        frame.input_shape = first_shape((args, kwargs))
        cursor.last_model = eager_cursor().last_model = frame.subject
        while cursor.early_regions:
            cursor.early_regions.pop().subject = frame.subject
    return frame


def _reads_batch_eagerly(model: Any, place: Place) -> bool:
    """False too where the batch is not this call's to fetch, as under Keras's own loops."""
    body = getattr(model, "call", model.__call__)
    return not isinstance(body, private_tf.TfFunction) and not any(
        frame.kind in (Kind.RUN, Kind.UNTIMED) for frame in place
    )


@guarded
def first_shape(structure: Any) -> Shape | None:
    first = structure[0] if type(structure) is tuple and structure else None
    if isinstance(first, private_tf.EagerTensor):  # as in almost every step
        return private_tf.shape_of(first)
    shapes = map(_shape, tf.nest.flatten(structure))
    return next((shape for shape in shapes if shape is not None), None)


def _shape(value: Any) -> Shape | None:
    shape = getattr(value, "shape", None)
    if isinstance(shape, tf.TensorShape):
        return None if shape.rank is None else tuple(shape.as_list())
    return tuple(shape) if isinstance(shape, tuple) else None
