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
from layerclock._analysis import journal
from layerclock._frameworks.tensorflow import gpus, private_tf
from layerclock._frameworks.tensorflow.hooks import profiler_spans
from layerclock._frameworks.tensorflow.hooks.frames import NOWHERE, OpGroup, Scope
from layerclock._frameworks.tensorflow.hooks.stamps import Stamps, stamps_for_move
from layerclock._frameworks.tensorflow.op import op_library
from layerclock._frameworks.tensorflow.session import (
    Positions,
    Session,
    guarded,
    locate,
    note_output,
)

if TYPE_CHECKING:
    from layerclock._frameworks.tensorflow.hooks.gradient_hooks import BackwardPass


class Tracker:
    """One thread's position, in eager mode or in one graph."""

    def __init__(self) -> None:
        self.group = NOWHERE
        self.within: tuple[int, ...] = ()  # what the order of a new visit starts with
        self.backward_pass: BackwardPass | None = None  # set between gradient functions
        self.differentiating: BackwardPass | None = None  # set within one
        self.last_model: weakref.ref[Any] | None = None
        self.early_regions: list[Scope] = []  # those before the first call of a model

    def move(self, group: OpGroup, failed: bool = False) -> None:
        raise NotImplementedError

    def move_through(self, group: OpGroup, tensors: list[Any]) -> list[Any]:
        """Move by a marker op that `tensors` pass through, and return them as they leave it."""
        raise NotImplementedError

    def produced(self, group: OpGroup, results: list[Any]) -> None:
        """`visit`, or the call that it began, gave these values."""
        raise NotImplementedError


class EagerTracker(Tracker):
    """Eager ops run as they are issued, so each move is recorded at once."""

    def __init__(self) -> None:
        super().__init__()
        self.thread_id = journal.new_thread_id()
        self.positions: Positions = {}
        self._profiled_until = 0
        self.skipping: weakref.WeakSet[Session] = weakref.WeakSet()  # their last call is untimed
        self.untimed_call: tuple[str, Scope] | None = None  # of the function that ran last

    @cached_property
    def gpu_pen(self) -> gpus.GpuPen | None:
        return gpus.GpuPen(self.thread_id) if gpus.any_visible() else None

    @cached_property
    def token(self) -> Any:
        """What a twin's markers need in order to write to this lane."""
        return tf.constant(self.thread_id, tf.int32)

    @cached_property
    def off_token(self) -> Any:
        return tf.constant(_core.SWITCHED_OFF, tf.int32)

    @guarded
    def move(self, group: OpGroup, failed: bool = False) -> None:
        self.write(self._arrive(group, failed))
        self.collect_if_between_steps()

    def move_through(self, group: OpGroup, tensors: list[Any]) -> list[Any]:
        stamps, outputs = self._arrive(group), []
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

    def _arrive(self, group: OpGroup, failed: bool = False) -> Stamps:
        self.group = group
        old, self.positions = self.positions, locate(group.stack)
        entered = group.stack[-1] if group.enters else None
        return stamps_for_move(old, self.positions, entered, failed)

    def write(self, stamps: Stamps) -> None:
        """Those of the move that has just been made."""
        if self.gpu_pen:
            self.gpu_pen.move(self.positions, stamps)
        else:
            for own in stamps.values():
                _core.write(own, self.thread_id)

    @guarded
    def collect_if_between_steps(self) -> None:
        due, profiled = journal.collection_is_due(), private_tf.profiler_is_recording()
        if (due or profiled) and not any(at.in_step for at in self.positions.values()):
            if profiled and not self.positions:
                self._profiled_until = profiler_spans.hand_over(
                    self.thread_id, self._profiled_until
                )
            journal.collect_if_due()

    def produced(self, group: OpGroup, results: list[Any]) -> None:
        if group.enters:
            note_output(self.positions, group.stack[-1])
        if self.gpu_pen:
            self.gpu_pen.follow(results)


class Labels:
    """Which visit made each op of a graph. It does not keep the graph alive."""

    def __init__(self) -> None:
        self.groups = [NOWHERE]
        self._starts = [0]
        self.trackers: dict[int, GraphTracker] = {}  # by thread

    def add(self, first_op: int, group: OpGroup) -> None:
        self._starts.append(first_op)
        self.groups.append(group)

    def group_of(self, op: Any) -> OpGroup:
        return self.groups[bisect_right(self._starts, private_tf.op_index(op)) - 1]


class GraphTracker(Tracker):
    """While tracing, a move only labels the ops to come. Places start at the graph's own top."""

    def __init__(self, graph: Any, labels: Labels) -> None:
        super().__init__()
        self._graph = weakref.ref(graph)
        self.labels = labels

    @guarded
    def move(self, group: OpGroup, failed: bool = False) -> None:
        self.group = group
        self.labels.add(private_tf.op_count(self._graph()), group)

    def move_through(self, group: OpGroup, tensors: list[Any]) -> list[Any]:
        """This graph may be exported, so only its instrumented copy gets the op itself."""
        self.move(group)
        return [tf.identity(tensor) for tensor in tensors]

    def produced(self, group: OpGroup, results: list[Any]) -> None:
        group.results += [
            (tensor.op.name, tensor.value_index)
            for result in results
            for tensor in tf.nest.flatten(result, expand_composites=tf.is_tensor(result))
            if tf.is_symbolic_tensor(tensor) and tensor.graph is self._graph()
        ]


class _ThreadState(threading.local):
    tracker: EagerTracker | None = None


_thread = _ThreadState()
labels_of: weakref.WeakKeyDictionary[Any, Labels] = weakref.WeakKeyDictionary()


def eager_tracker() -> EagerTracker:
    if _thread.tracker is None:
        _thread.tracker = EagerTracker()
    return _thread.tracker


def current_tracker() -> Tracker:
    if private_tf.executing_eagerly():
        return eager_tracker()
    graph = private_tf.default_graph()
    labels = labels_of.get(graph) or labels_of.setdefault(graph, Labels())
    thread = threading.get_ident()
    if thread not in labels.trackers:
        labels.trackers[thread] = GraphTracker(graph, labels)
    return labels.trackers[thread]


@contextmanager
def adopting(tracker: Tracker) -> Iterator[None]:
    """Continue with another thread's cursor. The two threads must take turns."""
    if isinstance(tracker, GraphTracker):
        try:
            tracker.labels.trackers[threading.get_ident()] = tracker
            yield
        finally:
            del tracker.labels.trackers[threading.get_ident()]
    else:
        assert isinstance(tracker, EagerTracker)
        _thread.tracker = tracker  # a replica's thread ends with its function
        yield


def with_fresh_tracker(function: Callable[..., Any], *args: Any) -> Any:
    """A `tf.py_function` may run on this very thread, and must not write between the markers."""
    tracker = _thread.tracker
    try:
        _thread.tracker = None
        return function(*args)
    finally:
        _thread.tracker = tracker
