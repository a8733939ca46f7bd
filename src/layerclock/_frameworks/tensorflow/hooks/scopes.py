"""Enter and leave a scope, as a `with` block."""

from __future__ import annotations

import weakref
from typing import Any

import tensorflow as tf

from layerclock import _core
from layerclock._frameworks.keras.library import libraries
from layerclock._frameworks.tensorflow import private_tf
from layerclock._frameworks.tensorflow.costs import counting, out_of_memory
from layerclock._frameworks.tensorflow.hooks import batch_copies, op_labels
from layerclock._frameworks.tensorflow.hooks.op_groups import OpGroup
from layerclock._frameworks.tensorflow.hooks.trackers import (
    EagerTracker,
    Tracker,
    current_tracker,
    eager_tracker,
)
from layerclock._frameworks.tensorflow.session import sessions
from layerclock._model.records import Mode, Shape, Signal
from layerclock._runtime import sampling
from layerclock._runtime.registry import guarded
from layerclock._runtime.scopes import Kind, Scope, Stack

# The kinds of scope whose own eager ops may be differentiated later.
_DIFFERENTIABLE = (Kind.LAYER, Kind.PHASE, Kind.REGION)
_STARTS_STEPS = (Kind.LAYER, Kind.STEP_BLOCK)  # in the user's own loop


class Inside:
    """Charges the ops of its block to `scope`, and their gradients too. With None, does nothing."""

    _scope: Scope | None = None
    _tracker: Tracker | None = None  # once it is entered
    _sample: sampling.Sample | None = None
    _labels_ops = False
    outputs: Any = None  # of a layer

    def __init__(self, scope: Scope | None) -> None:
        self._scope = scope

    def __enter__(self) -> Any:
        if (scope := self._scope) is None:
            return self
        tracker = current_tracker()
        self._tracker, self._outer = tracker, tracker.group.stack
        try:
            self._sample = _sample(scope) if scope.kind in _STARTS_STEPS else None
            if scope.kind in _DIFFERENTIABLE and isinstance(tracker, EagerTracker):
                self._labels_ops = op_labels.start_labelling_eager_ops()
            self._group = OpGroup.next((*self._outer, scope), tracker.within, enters=True)
            tracker.move(self._group)
            may_count = scope.kind in _STARTS_STEPS and not tracker.within
            if isinstance(tracker, EagerTracker) and (may_count or tracker.counts):
                counting.begin_scope(tracker, scope)
        except BaseException:  # Ctrl-C must not leave the tracker inside
            self._leave(failed=True)
            raise
        return self

    @_core.repeat_if_interrupted
    def __exit__(self, kind: type[BaseException] | None, error: Any = None, *_: Any) -> None:
        if error is not None and isinstance(self._tracker, EagerTracker):
            out_of_memory.note_eager(error, self._tracker)
        self._leave(failed=kind is not None)

    def _leave(self, failed: bool) -> None:
        if self._tracker is not None:
            self._tracker.move(OpGroup.next(self._outer, self._tracker.within), failed)
            if isinstance(self._tracker, EagerTracker) and self._tracker.counts and self._scope:
                counting.end_scope(self._tracker, self._scope, self.outputs, failed)
            if self._labels_ops:
                op_labels.stop_labelling_eager_ops()
            if self._sample:
                self._sample.end(failed)
            self._tracker = None


@guarded
def _sample(scope: Scope) -> sampling.Sample | None:
    sampled = any(each.leaves_steps_out for each in list(sessions.values()))
    if not (sampled and private_tf.executing_eagerly()):
        return None
    starting = sessions.holding(scope.subject()) if scope.subject else list(sessions.values())
    mode = mode_by_tape() if scope.subject else None
    return sampling.Sample(eager_tracker(), scope, starting, scope.kind, mode)


def mode_by_tape() -> Mode:
    return "train" if private_tf.tape_is_active() else "predict"


class LayerCall(Inside):
    """The call of a layer or a module. The block sets `outputs`."""

    def __init__(self, layer: Any, args: Any, kwargs: Any) -> None:
        self._scope, self._inputs = _scope_for(layer, args, kwargs), args[:1]

    def _leave(self, failed: bool) -> None:
        if self._scope and self._tracker and not failed:
            self._note_outputs(self._scope, self._tracker)
        super()._leave(failed)

    @guarded
    def _note_outputs(self, scope: Scope, tracker: Tracker) -> None:
        values = [self.outputs] if tf.is_tensor(self.outputs) else tf.nest.flatten(self.outputs)
        shapes = tuple(map(_shape, values))
        scope.output_shape = shapes[0] if len(shapes) == 1 else shapes
        scope.returns_input = any(self.outputs is each for each in self._inputs)
        tracker.produced(self._group, values)


class Region(Inside):
    """Outside any step, a region goes to the model called last, or failing that, next."""

    def __enter__(self) -> Any:
        assert self._scope is not None
        tracker = current_tracker()
        session = sessions.last_called(tracker.last_model or eager_tracker().last_model)
        self._scope.subject = session.model if session else None
        if tracker.last_model is None and not isinstance(tracker, EagerTracker):
            tracker.early_regions.append(self._scope)
        return super().__enter__()


@guarded
def _scope_for(layer: Any, args: Any, kwargs: Any) -> Scope | None:
    """None for a call that concerns no instrumented model.

    While tracing that cannot be known yet, as the function may later be called from anywhere.
    """
    tracker = current_tracker()
    session = sessions.get(id(layer))
    is_eager = isinstance(tracker, EagerTracker)
    holders = sessions.holding(layer)
    if isinstance(tracker, EagerTracker) and not (holders or tracker.positions):
        return None
    if (library := libraries.of(layer)) and library.is_symbolic(args, kwargs):
        return None
    if isinstance(tracker, EagerTracker) and not getattr(layer, "built", True):
        for replica in (*tracker.positions, *(r for each in holders for r in each.replicas)):
            replica.journal.signal(Signal.WARM_UP)
    if any(scope.kind is Kind.OPAQUE for scope in tracker.group.stack):
        for each in list(sessions.values()):
            each.tree.explain(layer, "inside tf.vectorized_map, its time goes to its caller")
        if session is not None:
            session.complain("Calls of the model inside tf.vectorized_map are not timed.")
        return None
    scope = Scope(
        Kind.LAYER, weakref.ref(layer), recomputed=bool(tracker.within), traced=not is_eager
    )
    if session is not None:
        if isinstance(tracker, EagerTracker) and _reads_batch_eagerly(layer, tracker.group.stack):
            batch_copies.wait_for((args, kwargs), session)
        scope.input_shape = first_shape((args, kwargs))
        if not is_eager:
            session.journal.note_trace()
    is_outermost = all(scope.kind is not Kind.LAYER for scope in tracker.group.stack)
    if called := session or (holders[0] if holders and is_outermost else None):
        tracker.last_model = eager_tracker().last_model = called.model
        while tracker.early_regions:
            tracker.early_regions.pop().subject = called.model
    return scope


def _reads_batch_eagerly(model: Any, stack: Stack) -> bool:
    """False too where the batch is not this call's to fetch, as under Keras's own loops."""
    body = getattr(model, "call", model.__call__)
    return not isinstance(body, private_tf.TfFunction) and not any(
        scope.kind in (Kind.RUN, Kind.UNTIMED) for scope in stack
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
