"""Track which scopes a thread is inside, in eager mode and while a graph is traced."""

from __future__ import annotations

import threading
import weakref
from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING, Any, ClassVar

import tensorflow as tf

from layerclock import _core
from layerclock._frameworks.tensorflow import gpus, private_tf
from layerclock._frameworks.tensorflow.hooks import profiler_spans
from layerclock._frameworks.tensorflow.hooks.op_groups import NOWHERE, OpGroup
from layerclock._frameworks.tensorflow.op import op_library
from layerclock._frameworks.tensorflow.session import locate
from layerclock._model.records import Signal
from layerclock._runtime.positions import Positions, note_output
from layerclock._runtime.registry import guarded
from layerclock._runtime.scopes import Scope
from layerclock._runtime.session import Replica, Session
from layerclock._runtime.stamps import Stamps, stamps_for_move
from layerclock._runtime.streams import SharedStream
from layerclock._runtime.tracker import ThreadTracker

if TYPE_CHECKING:
    from layerclock._frameworks.tensorflow.costs.step_count import StepCount
    from layerclock._frameworks.tensorflow.hooks.gradient_hooks import BackwardPass


class Tracker:
    """One thread's position, in eager mode or in one graph."""

    def __init__(self) -> None:
        self.group = NOWHERE
        self.within: tuple[int, ...] = ()  # what the order of a new group starts with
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
        """`group`, or the call that it began, gave these values."""
        raise NotImplementedError


class EagerTracker(Tracker, ThreadTracker):
    """Eager ops run as they are issued, so each move is recorded at once."""

    def __init__(self) -> None:
        Tracker.__init__(self)
        ThreadTracker.__init__(self)
        self.untimed_call: tuple[str, Scope] | None = None  # of the function that ran last
        self.counts: dict[Session, StepCount] = {}  # of the steps that are being counted
        self._profiled_until = 0

    @cached_property
    def sees_gpus(self) -> bool:
        return gpus.any_visible()

    @cached_property
    def token(self) -> Any:
        """The input that tells a marker op which thread it runs for."""
        return tf.constant(self.thread_id, tf.int32)

    @cached_property
    def off_token(self) -> Any:
        return tf.constant(_core.SWITCHED_OFF, tf.int32)

    def leaves_out(self, session: Session) -> bool:
        return any(session in scope.untimed for scope in self.group.stack)

    def stream_of(self, replica: Replica) -> SharedStream | None:
        return self.gpus.get(replica) or (gpus.home_of(replica) if self.sees_gpus else None)

    @guarded
    def move(self, group: OpGroup, failed: bool = False) -> None:
        self.group = group
        self.move_to(locate(group.stack), group.stack[-1] if group.enters else None, failed)
        self.collect_if_between_steps()

    def record(self, new: Positions, stamps: Stamps) -> None:
        if self.sees_gpus:
            self._find_gpus(new.keys() - self.positions.keys())
        ThreadTracker.record(self, new, stamps)

    def move_through(self, group: OpGroup, tensors: list[Any]) -> list[Any]:
        self.group, new, outputs = group, locate(group.stack), []
        stamps = stamps_for_move(self.positions, new, group.stack[-1] if group.enters else None)
        self._follow(tensors)
        device = gpus.gpu_of(tensors[0].device) if self.sees_gpus else None
        by_op = all(self.gpus.get(replica) is device for replica in stamps)
        self.record(new, {} if by_op else stamps)  # rather than move the tensor
        unwritten = list(chain(*stamps.values())) if by_op else []
        for tensor in tensors:
            with tf.device(tensor.device):
                outputs += op_library.mark(self.token, unwritten, [tensor], eager=True)[1]
            unwritten = []
        return outputs

    def produced(self, group: OpGroup, results: list[Any]) -> None:
        if group.enters and (scope := group.stack[-1]).subject:
            note_output(self.positions, scope.subject(), scope.output_shape, scope.returns_input)
        self._follow(results)

    @guarded
    def collect_if_between_steps(self) -> None:
        if not self.positions and private_tf.profiler_is_recording():
            self._profiled_until = profiler_spans.hand_over(self.thread_id, self._profiled_until)
        ThreadTracker.collect_if_between_steps(self)

    @contextmanager
    def assigning(self, homes: dict[Replica, gpus.Gpu | None], off: bool) -> Iterator[None]:
        """Assign GPUs to this thread for a compiled function, whose markers cannot read a token."""
        try:
            for home in filter(None, homes.values()):
                self.hold(home)
                home.assign(_core.SWITCHED_OFF if off else self.thread_id)
            yield
        finally:
            for replica, gpu in homes.items():
                # Its last markers may have been taken for the other thread's. This one fails too.
                if gpu and gpu.shared and replica not in self.positions:
                    stamp = replica.journal.channel, Signal.PAUSE, 0
                    _core.write(stamp, self.thread_id, gpu.number)
            self.release_if_idle()

    @guarded
    def _find_gpus(self, starting: set[Replica]) -> None:
        if homes := {each: home for each in starting if (home := gpus.home_of(each))}:
            self.gpus = self.gpus | homes

    @guarded
    def _follow(self, results: list[Any]) -> None:
        if self.sees_gpus and (gpu := gpus.gpu_that_made(results)):
            self.follow_to_gpu(gpu)


class Labels:
    """The group of each op of a graph. It does not keep the graph alive."""

    by_graph: ClassVar[weakref.WeakKeyDictionary[Any, Labels]] = weakref.WeakKeyDictionary()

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
    """While tracing, a move only labels the ops to come. Stacks start empty in each graph."""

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


def eager_tracker() -> EagerTracker:
    if _thread.tracker is None:
        _thread.tracker = EagerTracker()
    return _thread.tracker


def current_tracker() -> Tracker:
    if private_tf.executing_eagerly():
        return eager_tracker()
    graph = private_tf.default_graph()
    labels = Labels.by_graph.get(graph) or Labels.by_graph.setdefault(graph, Labels())
    thread = threading.get_ident()
    if thread not in labels.trackers:
        labels.trackers[thread] = GraphTracker(graph, labels)
    return labels.trackers[thread]


@contextmanager
def adopting(tracker: Tracker) -> Iterator[None]:
    """Continue with another thread's tracker. The two threads must take turns."""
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
