"""Follow the program from place to place, in eager mode and while a graph is traced."""

from __future__ import annotations

import threading
import weakref
from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from layerclock import _core
from layerclock._results import journal
from layerclock._tensorflow import gpus, op_library, private_tf, profiler_spans
from layerclock._tensorflow.frames import NOWHERE, Frame, Visit
from layerclock._tensorflow.session import Session, Standings, guarded, locate, note_output
from layerclock._tensorflow.stamps import Stamps, stamps_for_move

if TYPE_CHECKING:
    from layerclock._tensorflow.gradient_hooks import BackwardPass


class Cursor:
    """One thread's position, in eager mode or in one graph."""

    def __init__(self) -> None:
        self.visit = NOWHERE
        self.within: tuple[int, ...] = ()  # what the order of a new visit starts with
        self.backward_pass: BackwardPass | None = None  # set between gradient functions
        self.differentiating: BackwardPass | None = None  # set within one
        self.last_model: weakref.ref[Any] | None = None
        self.early_regions: list[Frame] = []  # those before the first call of a model

    def move(self, visit: Visit, failed: bool = False) -> None:
        raise NotImplementedError

    def move_through(self, visit: Visit, tensors: list[Any]) -> list[Any]:
        """Move by a marker op that `tensors` pass through, and return them as they leave it."""
        raise NotImplementedError

    def produced(self, visit: Visit, results: list[Any]) -> None:
        """`visit`, or the call that it began, gave these values."""
        raise NotImplementedError


class EagerCursor(Cursor):
    """Eager ops run as they are issued, so each move is recorded at once."""

    def __init__(self) -> None:
        super().__init__()
        self.lane = journal.new_lane()
        self.standings: Standings = {}
        self._profiled_until = 0
        self.skipping: weakref.WeakSet[Session] = weakref.WeakSet()  # their last call is untimed
        self.untimed_call: tuple[str, Frame] | None = None  # of the function that ran last

    @cached_property
    def gpu_pen(self) -> gpus.GpuPen | None:
        return gpus.GpuPen(self.lane) if gpus.any_visible() else None

    @cached_property
    def token(self) -> Any:
        """What a twin's markers need in order to write to this lane."""
        return tf.constant(self.lane, tf.int32)

    @cached_property
    def off_token(self) -> Any:
        return tf.constant(_core.OFF_LANE, tf.int32)

    @guarded
    def move(self, visit: Visit, failed: bool = False) -> None:
        self.write(self._arrive(visit, failed))
        self.collect_if_between_steps()

    def move_through(self, visit: Visit, tensors: list[Any]) -> list[Any]:
        stamps, outputs = self._arrive(visit), []
        if self.gpu_pen:
            self.gpu_pen.follow(tensors)
            if not self.gpu_pen.would_write_on(tensors[0].device, stamps):
                self.write(stamps)  # rather than move the tensor
                stamps = {}
        unwritten = list(chain(*stamps.values()))
        for tensor in tensors:
            with tf.device(tensor.device):
                outputs += op_library.mark(self.token, unwritten, [tensor], eager=True)[1]
            unwritten = []
        return outputs

    def _arrive(self, visit: Visit, failed: bool = False) -> Stamps:
        self.visit = visit
        old, self.standings = self.standings, locate(visit.place)
        entered = visit.place[-1] if visit.enters else None
        return stamps_for_move(old, self.standings, entered, failed)

    def write(self, stamps: Stamps) -> None:
        """Those of the move that has just been made."""
        if self.gpu_pen:
            self.gpu_pen.move(self.standings, stamps)
        else:
            for own in stamps.values():
                _core.write(own, self.lane)

    @guarded
    def collect_if_between_steps(self) -> None:
        due, profiled = journal.collection_is_due(), private_tf.profiler_is_recording()
        if (due or profiled) and not any(at.in_step for at in self.standings.values()):
            if profiled and not self.standings:
                self._profiled_until = profiler_spans.hand_over(self.lane, self._profiled_until)
            journal.collect_if_due()

    def produced(self, visit: Visit, results: list[Any]) -> None:
        if visit.enters:
            note_output(self.standings, visit.place[-1])
        if self.gpu_pen:
            self.gpu_pen.follow(results)


class Labels:
    """Which visit made each op of a graph. It does not keep the graph alive."""

    def __init__(self) -> None:
        self.visits = [NOWHERE]
        self._starts = [0]
        self.cursors: dict[int, GraphCursor] = {}  # by thread

    def add(self, first_op: int, visit: Visit) -> None:
        self._starts.append(first_op)
        self.visits.append(visit)

    def visit_of(self, op: Any) -> Visit:
        return self.visits[bisect_right(self._starts, private_tf.op_index(op)) - 1]


class GraphCursor(Cursor):
    """While tracing, a move only labels the ops to come. Places start at the graph's own top."""

    def __init__(self, graph: Any, labels: Labels) -> None:
        super().__init__()
        self._graph = weakref.ref(graph)
        self.labels = labels

    @guarded
    def move(self, visit: Visit, failed: bool = False) -> None:
        self.visit = visit
        self.labels.add(private_tf.op_count(self._graph()), visit)

    def move_through(self, visit: Visit, tensors: list[Any]) -> list[Any]:
        """This graph may be exported, so only its instrumented copy gets the op itself."""
        self.move(visit)
        return [tf.identity(tensor) for tensor in tensors]

    def produced(self, visit: Visit, results: list[Any]) -> None:
        visit.results += [
            (tensor.op.name, tensor.value_index)
            for result in results
            for tensor in tf.nest.flatten(result, expand_composites=tf.is_tensor(result))
            if tf.is_symbolic_tensor(tensor) and tensor.graph is self._graph()
        ]


class _ThreadState(threading.local):
    cursor: EagerCursor | None = None


_thread = _ThreadState()
labels_of: weakref.WeakKeyDictionary[Any, Labels] = weakref.WeakKeyDictionary()


def eager_cursor() -> EagerCursor:
    if _thread.cursor is None:
        _thread.cursor = EagerCursor()
    return _thread.cursor


def current_cursor() -> Cursor:
    if private_tf.executing_eagerly():
        return eager_cursor()
    graph = private_tf.default_graph()
    labels = labels_of.get(graph) or labels_of.setdefault(graph, Labels())
    thread = threading.get_ident()
    if thread not in labels.cursors:
        labels.cursors[thread] = GraphCursor(graph, labels)
    return labels.cursors[thread]


@contextmanager
def adopting(cursor: Cursor) -> Iterator[None]:
    """Continue with another thread's cursor. The two threads must take turns."""
    if isinstance(cursor, GraphCursor):
        try:
            cursor.labels.cursors[threading.get_ident()] = cursor
            yield
        finally:
            del cursor.labels.cursors[threading.get_ident()]
    else:
        assert isinstance(cursor, EagerCursor)
        _thread.cursor = cursor  # a replica's thread ends with its function
        yield


def lend_lane_to_twin(function: Callable[..., Any], *args: Any) -> Any:
    """A `tf.py_function` may run on this very thread, and must not write between the markers."""
    cursor = _thread.cursor
    try:
        _thread.cursor = None
        return function(*args)
    finally:
        _thread.cursor = cursor
