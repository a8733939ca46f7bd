"""What is known of each traced function, and its marked copies."""

from __future__ import annotations

from collections.abc import Hashable, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar
from weakref import WeakKeyDictionary, WeakSet

import tensorflow as tf

from layerclock._frameworks.tensorflow import anatomy, private_tf
from layerclock._frameworks.tensorflow.gpus import Gpu
from layerclock._frameworks.tensorflow.hooks.trackers import EagerTracker
from layerclock._frameworks.tensorflow.markers.dataflow import size_of
from layerclock._frameworks.tensorflow.markers.gpu_graphs import is_copied
from layerclock._frameworks.tensorflow.markers.library import FunctionLibrary, flag
from layerclock._frameworks.tensorflow.op.compiler_hook import Program
from layerclock._frameworks.tensorflow.session import TensorFlowSession, sessions
from layerclock._locks import new_lock
from layerclock._model.records import Signal
from layerclock._runtime.registry import guarded
from layerclock._runtime.scopes import Kind, Stack
from layerclock._runtime.session import Replica


@dataclass(eq=False)
class MarkedFunction:
    sessions: tuple[TensorFlowSession, ...]
    homes: dict[Replica, Gpu | None]  # empty on a machine without a GPU
    on_host: tuple[int, ...]  # the positions of the arguments that its graph copies to a GPU
    functions: Sequence[Any] = ()  # its callees, then itself; none where the original must run
    has_run: bool = False
    programs: Sequence[Program] = ()  # those in it that get their markers after fusion
    reviewed: int = -1  # how many compilations there had been when those were last looked at
    one_at_a_time: Any = None  # a lock, if its markers cannot tell two threads' runs apart


NO_CALL: tuple[Stack | None, MarkedFunction | None, bool] = None, None, False


class TracedFunction:
    """It does not keep the function alive."""

    by_graph: ClassVar[MutableMapping[Any, dict[bytes, TracedFunction]]] = WeakKeyDictionary()
    marking: ClassVar = new_lock()  # held while a copy is made

    def __init__(self, function: Any) -> None:
        library = FunctionLibrary(function)
        scopes = library.scopes()
        self.has_labels = bool(scopes)
        self.has_backward = any(scope.backward for scope in scopes)
        self.has_seeded_ops = self.has_labels and library.has_seeded_ops()
        calls = [scope for scope in scopes if scope.subject and scope.kind is not Kind.UPDATE]
        self._called = [scope.subject for scope in calls]  # layers, and the models of regions
        self._started = [  # the layers whose forward pass it holds
            scope.subject
            for scope in calls
            if scope.kind is Kind.LAYER and not (scope.backward or scope.recomputed)
        ]
        definition = library.definition(function.name.decode())
        self.is_compiled = flag(definition, "_XlaMustCompile")
        self.holds_compiled = self.has_labels and library.holds_compiled()
        self.batch_arguments = [  # those that would be copied to a GPU
            index
            for index, tensor in enumerate(private_tf.traced_graph(function).inputs)
            if is_copied(tensor.dtype, size_of(tensor))
        ]
        self.copies: dict[Hashable, MarkedFunction] = {}
        self.last_call = NO_CALL  # its stack, the copy for that, and whether its markers were off
        self.must_stay_apart = False  # markers after fusion have turned out not to do
        self.called: tuple[TensorFlowSession, ...] = ()
        self.started: tuple[TensorFlowSession, ...] = ()  # of those, with a forward pass in it
        self.costed: tuple[TensorFlowSession, ...] = ()  # of those, with `costs=True`
        self.counted_for: WeakSet[TensorFlowSession] = WeakSet()
        self.checked = -1  # the `changes` of the registry when `called` was worked out

    def find_sessions(self) -> None:
        self.checked, self.last_call = sessions.changes, NO_CALL
        self.called, self.started = _holding(self._called), _holding(self._started)
        self.costed = tuple(each for each in self.started if each.selection.costs)
        for session in self.called:
            session.traced_functions.add(self)

    def add_copy(self, key: Hashable, marked: MarkedFunction) -> None:
        self.copies[key] = marked
        for session in marked.sessions:
            session.traced_functions.add(self)

    def forget(self, session: TensorFlowSession) -> None:
        """Free the copies that were marked for it."""
        copies, self.called, self.started = list(self.copies.items()), (), ()
        self.costed = ()
        self.copies = {key: marked for key, marked in copies if session not in marked.sessions}
        self.checked, self.last_call, self.must_stay_apart = -1, NO_CALL, False


def _holding(references: Sequence[Any]) -> tuple[TensorFlowSession, ...]:
    layers = [layer for each in references if (layer := each()) is not None]
    return tuple(s for s in list(sessions.values()) if any(map(s.tree.includes, layers)))


@guarded
def traced_function_of(
    function: Any, tensors: Sequence[Any], tracker: EagerTracker
) -> TracedFunction | None:
    """None for a function that has no labels."""
    graph = private_tf.traced_graph(function)
    if graph is None:
        return None
    functions = TracedFunction.by_graph.get(graph) or TracedFunction.by_graph.setdefault(graph, {})
    traced = functions.get(function.name)
    if traced is None:
        traced = functions[function.name] = TracedFunction(function)
        untimed = (s for scope in tracker.group.stack for s in scope.untimed)
        for replica in (*tracker.positions, *(session.replicas[0] for session in untimed)):
            replica.journal.signal(Signal.WARM_UP)  # it has most likely just been traced
    if traced.checked != sessions.changes:
        traced.find_sessions()
        if not any(at.attribution.payer.layers for at in tracker.positions.values()):
            _complain_if_stale(graph, tensors, traced)  # else a row has its time
    return traced if traced.has_labels else None


def _complain_if_stale(graph: Any, tensors: Sequence[Any], traced: TracedFunction) -> None:
    """A trace from before `instrument` has no labels. Its use of the weights gives it away."""
    handles = {id(tensor) for tensor in tensors if tensor.dtype == tf.resource}
    for session in list(sessions.values()) if handles else ():
        if (
            any(private_tf.tensor_id(each) < session.trace_count for each in graph.inputs)
            and session not in traced.called
            and not handles.isdisjoint(
                map(id, private_tf.handles_of(anatomy.weights_of(session.model())))
            )
        ):
            session.complain(
                f"The tf.function {graph.name!r} was traced before instrument(), so the layers in "
                "it are not timed. Create it again after instrument()."
            )
