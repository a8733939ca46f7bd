"""Label the ops that JAX traces with the scopes that they are in.

JAX keeps a stack of names with each op, through every transformation. A label is an element of that
stack which prints as nothing, so the user's jaxprs, HLO and exported programs stay as they were.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax

from layerclock._frameworks.jax import private_jax
from layerclock._frameworks.jax.session import JaxSession, sessions
from layerclock._frameworks.jax.tracker import thread
from layerclock._model.records import OutputShape, Shape
from layerclock._runtime.registry import guarded
from layerclock._runtime.scopes import Kind, Scope


class Label:
    name = ""

    def wrap(self, names: list[str]) -> None:
        """How JAX asks an element for its part of the printed name."""


@dataclass(eq=False)
class Entered(Label):
    scope: Scope
    module: Any = None  # a `Member`, if only the whole program can show which layer that is
    is_mapped: bool = False  # the shape of its input has an axis that `vmap` hides
    is_differentiated: bool = False
    # Layers that return their input have no op, so their neighbours carry their labels.
    idle_before: list[Entered] = field(default_factory=list)
    idle_within: list[Entered] = field(default_factory=list)  # after its last child with ops


@contextmanager
def inside(label: Entered) -> Iterator[None]:
    outer = thread.labels
    with private_jax.on_name_stack(label):
        try:
            thread.labels = [*outer, label]
            yield
        finally:
            thread.labels = outer
    if outer and label.scope.returns_input:
        outer[-1].idle_within.append(label)
    elif outer:
        label.idle_before, outer[-1].idle_within = outer[-1].idle_within, []


def for_layer(layer: Any) -> Entered:
    return Entered(Scope(Kind.LAYER, weakref.ref(layer), traced=True))


def traced_call(labels: Sequence[Entered], call: Callable[[], Any], arguments: Any) -> Any:
    """Call a layer. It has a label for each instrumented model that it may be a part of."""
    with ExitStack() as stack:
        for label in labels:
            _note_inputs(label, arguments)
            stack.enter_context(inside(label))
        outputs = call()
        for label in labels:
            _note_outputs(label, arguments, outputs)
    return outputs


def eager_call(holders: Sequence[JaxSession], call: Callable[[], Any]) -> Any:
    """The jitted functions that a layer calls by itself are no steps."""
    tracker = thread.tracker
    depth = tracker.eager_calls
    for session in holders:
        session.ran_without_jit = True
        session.was_transformed_without_jit |= not private_jax.is_untransformed()
    try:
        tracker.eager_calls = depth + 1
        return call()
    finally:
        tracker.eager_calls = depth


def first_shape(values: Any) -> Shape | None:
    return next(filter(lambda shape: shape is not None, map(_shape_of, _leaves(values))), None)


@guarded
def _note_inputs(label: Entered, arguments: Any) -> None:
    subject = label.scope.subject() if label.scope.subject else None
    if session := sessions.get(id(subject)):
        session.journal.note_trace()
        first = next((x for x in _leaves(arguments) if hasattr(x, "shape")), None)
        label.scope.input_shape = _shape_of(first)
        label.is_mapped = any(private_jax.mapped_sizes(first))


@guarded
def _note_outputs(label: Entered, arguments: Any, outputs: Any) -> None:
    scope, label.is_differentiated = label.scope, private_jax.has_tangent(outputs)
    shapes = tuple(map(_shape_of, _leaves(outputs)))
    shape: OutputShape = shapes[0] if len(shapes) == 1 else shapes
    scope.output_shape = shape
    scope.returns_input = any(outputs is each for each in arguments[0][:1])


def _is_opaque(value: Any) -> bool:
    """Flattening any other class would run the user's code."""
    return not isinstance(value, tuple | list | dict)


_leaves = partial(jax.tree.leaves, is_leaf=_is_opaque)


def _shape_of(value: Any) -> Shape | None:
    if not isinstance(shape := getattr(value, "shape", None), tuple):
        return None
    sizes = (*reversed(list(private_jax.mapped_sizes(value))), *shape)
    return tuple(size if isinstance(size, int) else None for size in sizes)
