"""Follow Keras into its steps and layers.

The hooks sit on Keras's classes, and no layer is touched. So layers that are built late are seen,
and saving, pickling and cloning find nothing of ours.
"""

from __future__ import annotations

import weakref
from contextlib import ExitStack
from functools import partial
from time import monotonic
from typing import Any, Protocol

from layerclock._frameworks.keras import lifecycle_hooks, step_functions
from layerclock._frameworks.keras.library import KerasLibrary
from layerclock._frameworks.patching import Function
from layerclock._frameworks.tensorflow.costs import counting
from layerclock._frameworks.tensorflow.hooks import batch_copies, phase_hooks
from layerclock._frameworks.tensorflow.hooks.scopes import Inside, LayerCall, first_shape
from layerclock._frameworks.tensorflow.hooks.trackers import EagerTracker, current_tracker
from layerclock._frameworks.tensorflow.hooks.transitions import call_inside
from layerclock._frameworks.tensorflow.session import sessions
from layerclock._model.records import Mode
from layerclock._runtime import sampling
from layerclock._runtime.chores import chores
from layerclock._runtime.scopes import Kind, Scope


class _Library(KerasLibrary, Protocol):
    def hook_single_steps(self, undo: ExitStack, hook: Function) -> None:
        """`hook(weak reference to the model, step, batch)` runs one step on one batch."""


def install(undo: ExitStack, library: _Library) -> None:
    library.hook_layer_calls(undo, _call_layer)
    library.hook_single_steps(undo, _step)
    step_functions.install(undo, library, sessions, _run)
    lifecycle_hooks.install(undo, library, sessions)
    phase_hooks.hook_phases(undo, library.phase_methods())


def _run(model: weakref.ref[Any], mode: Mode, original: Function, /, *args: Any) -> Any:
    session, tracker = sessions.get(id(model())), current_tracker()
    if session is None or not isinstance(tracker, EagerTracker):
        with Inside(Scope(Kind.RUN, model, mode)):
            return original(*args)
    outer, loop = tracker.group, session.samplers.get((id(original), mode))
    if loop and not (outer.stack or session.has_seeded_ops) and (session.paused or loop.skip()):
        activity = session.activities.begin("untimed", session.steps_per_execution)
        try:  # no model is in a step before or after this move, so it needs no marker
            tracker.group = session.untimed_group
            result = original(*args)
        finally:
            tracker.group = outer
            session.activities.resume(activity)
        if monotonic() >= chores.due:  # such steps write too few records to ask more often
            tracker.collect_if_between_steps()
        return result

    facts: dict[str, Any] = {"mode": mode, "in_fit": session.is_in_fit(mode)}
    if not sampling.is_undecided(session, tracker):
        return call_inside(session, tracker, Kind.RUN, facts, original, args, {})
    choice, steps = Scope(Kind.UNTIMED), session.steps_per_execution
    with sampling.Sample(tracker, choice, [session], id(original), mode, steps):
        facts["untimed"] = choice.untimed
        return call_inside(session, tracker, Kind.RUN, facts, original, args, {})


def _step(model: weakref.ref[Any], original: Function, data: Any) -> Any:
    if (session := sessions.get(id(model()))) is None:
        return original(data)
    if not isinstance(tracker := current_tracker(), EagerTracker):
        with Inside(Scope(Kind.STEP, model, input_shape=first_shape(data))):
            return original(data)
    if tracker.group is session.untimed_group:
        return original(data)
    if tracker.positions and model().run_eagerly:  # type: ignore[union-attr]
        batch_copies.wait_for(data, session)
    facts = {"input_shape": (shape := first_shape(data))}
    if session.counting.is_on:
        original = partial(counting.keras_step, tracker, session, shape, original)
    return call_inside(session, tracker, Kind.STEP, facts, original, (data,), {})


def _call_layer(original: Function, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    with LayerCall(layer, args, kwargs) as call:
        call.outputs = original(layer, *args, **kwargs)
    return call.outputs
