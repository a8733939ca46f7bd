"""Follow Keras into its steps and layers.

The hooks sit on Keras's classes, and no layer is touched. So layers that are built late are seen,
and saving, pickling and cloning find nothing of ours.
"""

from __future__ import annotations

import functools
import weakref
from contextlib import ExitStack
from typing import Any

from layerclock._frameworks.keras import libraries
from layerclock._frameworks.keras.library import KerasLibrary
from layerclock._frameworks.patching import Function, patch, wrap
from layerclock._frameworks.tensorflow.hooks import batch_copies
from layerclock._frameworks.tensorflow.hooks.frames import Kind, Scope
from layerclock._frameworks.tensorflow.hooks.scopes import Inside, LayerCall, first_shape
from layerclock._frameworks.tensorflow.hooks.trackers import EagerTracker, current_tracker
from layerclock._frameworks.tensorflow.hooks.transitions import call_inside
from layerclock._frameworks.tensorflow.hooks.turns import Turn, needs_turn
from layerclock._frameworks.tensorflow.session import sessions
from layerclock._model.records import MODES, Mode


def install(undo: ExitStack, library: KerasLibrary) -> None:
    library.hook_layer_calls(undo, _call_layer)
    library.hook_single_steps(undo, _step)
    for mode in MODES:
        patch(undo, library.trainer, f"make_{mode}_function", functools.partial(_make_run, mode))


def replace_step_functions(model: Any) -> bool:
    """Make the step functions that Keras has cached again, now with hooks, if there are any.

    Dropping them would not do, since a `fit` may be under way. Tracing stays lazy.
    """
    cached = _cached_step_functions(model)
    for mode, function in cached.items():
        if hasattr(made := _remake(model, mode), "layerclock_replaced"):
            made.layerclock_replaced = function
    return bool(cached)


def restore_step_functions(model: Any) -> None:
    """Give back those that were replaced, which spares compiling them again."""
    for mode, function in _cached_step_functions(model).items():
        if earlier := getattr(function, "layerclock_replaced", None):
            setattr(model, f"{mode}_function", earlier)
        else:
            _remake(model, mode)


def _cached_step_functions(model: Any) -> dict[Mode, Function]:
    """Those of Keras's making. One that the user has put there cannot be made again."""
    cached = {mode: getattr(model, f"{mode}_function", None) for mode in MODES}
    return {
        mode: function
        for mode, function in cached.items()
        if function and str(getattr(function, "__module__", "")).startswith(("keras.", "tf_keras."))
    }


def _remake(model: Any, mode: Mode) -> Any:
    setattr(model, f"{mode}_function", None)
    getattr(model, f"make_{mode}_function")()
    return getattr(model, f"{mode}_function")


def _make_run(mode: Mode, original: Function, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    name = f"{mode}_function"
    before = getattr(model, name)
    result = original(model, *args, **kwargs)
    if (made := getattr(model, name)) is before or (session := sessions.get(id(model))) is None:
        return result
    session.steps_per_execution = libraries.steps_per_execution(model)
    hooked: Any = wrap(made, functools.partial(_run, weakref.ref(model), mode))
    hooked.layerclock_replaced = None
    setattr(model, name, hooked)
    return hooked if result is made else result


def _run(model: weakref.ref[Any], mode: Mode, original: Function, /, *args: Any) -> Any:
    session, tracker = sessions.get(id(model())), current_tracker()
    if session is None or not isinstance(tracker, EagerTracker):
        with Inside(Scope(Kind.RUN, model, mode)):
            return original(*args)
    outer, loop = tracker.group, session.samplers.get((id(original), mode))
    if loop and not (outer.stack or session.has_seeded_ops) and loop.skip():
        try:  # no model is in a step before or after this move, so it writes nothing
            tracker.group = session.untimed_group
            return original(*args)
        finally:
            tracker.group = outer

    batch = session.batches.get(mode)
    facts: dict[str, Any] = {"mode": mode, "in_fit": batch is not None and batch[2]}
    if not needs_turn(session, tracker):
        return call_inside(session, tracker, Kind.RUN, facts, original, args, {})
    turn, failed = Turn(session, tracker, id(original), mode), True
    facts["untimed"] = () if turn.timed else (session,)
    turn.begin()
    try:
        result = call_inside(session, tracker, Kind.RUN, facts, original, args, {})
        failed = False
    finally:
        turn.end(failed)
    return result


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
    facts = {"input_shape": first_shape(data)}
    return call_inside(session, tracker, Kind.STEP, facts, original, (data,), {})


def _call_layer(original: Function, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    with LayerCall(layer, args, kwargs) as call:
        call.outputs = original(layer, *args, **kwargs)
    return call.outputs
