"""Follow Keras into its steps and layers.

The hooks sit on Keras's classes, and no layer is touched. So layers that are built late are seen,
and saving, pickling and cloning find nothing of ours.
"""

from __future__ import annotations

import functools
import weakref
from contextlib import ExitStack
from typing import Any

from layerclock._patching import Function, patch, wrap
from layerclock._results.sites import MODES, Mode
from layerclock._tensorflow import batch_copies, flavours
from layerclock._tensorflow.cursor import EagerCursor, current_cursor
from layerclock._tensorflow.flavour import Flavour
from layerclock._tensorflow.frames import Frame, Kind
from layerclock._tensorflow.hops import call_inside
from layerclock._tensorflow.scopes import Inside, LayerCall, first_shape
from layerclock._tensorflow.session import sessions
from layerclock._tensorflow.turns import Turn, needs_turn


def install(undo: ExitStack, flavour: Flavour) -> None:
    flavour.hook_layer_calls(undo, _call_layer)
    flavour.hook_single_steps(undo, _step)
    for mode in MODES:
        patch(undo, flavour.trainer, f"make_{mode}_function", functools.partial(_make_run, mode))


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
    session.steps_per_execution = flavours.steps_per_execution(model)
    hooked: Any = wrap(made, functools.partial(_run, weakref.ref(model), mode))
    hooked.layerclock_replaced = None
    setattr(model, name, hooked)
    return hooked if result is made else result


def _run(model: weakref.ref[Any], mode: Mode, original: Function, /, *args: Any) -> Any:
    session, cursor = sessions.get(id(model())), current_cursor()
    if session is None or not isinstance(cursor, EagerCursor):
        with Inside(Frame(Kind.RUN, model, mode)):
            return original(*args)
    outer, loop = cursor.visit, session.samplers.get((id(original), mode))
    if loop and not (outer.place or session.has_seeded_ops) and loop.skip():
        try:  # no model is in a step before or after this move, so it writes nothing
            cursor.visit = session.untimed_visit
            return original(*args)
        finally:
            cursor.visit = outer

    batch = session.batches.get(mode)
    facts: dict[str, Any] = {"mode": mode, "in_fit": batch is not None and batch[2]}
    if not needs_turn(session, cursor):
        return call_inside(session, cursor, Kind.RUN, facts, original, args, {})
    turn, failed = Turn(session, cursor, id(original), mode), True
    facts["untimed"] = () if turn.timed else (session,)
    turn.begin()
    try:
        result = call_inside(session, cursor, Kind.RUN, facts, original, args, {})
        failed = False
    finally:
        turn.end(failed)
    return result


def _step(model: weakref.ref[Any], original: Function, data: Any) -> Any:
    if (session := sessions.get(id(model()))) is None:
        return original(data)
    if not isinstance(cursor := current_cursor(), EagerCursor):
        with Inside(Frame(Kind.STEP, model, input_shape=first_shape(data))):
            return original(data)
    if cursor.visit is session.untimed_visit:
        return original(data)
    if cursor.standings and model().run_eagerly:  # type: ignore[union-attr]
        batch_copies.wait_for(data, session)
    facts = {"input_shape": first_shape(data)}
    return call_inside(session, cursor, Kind.STEP, facts, original, (data,), {})


def _call_layer(original: Function, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    with LayerCall(layer, args, kwargs) as call:
        call.outputs = original(layer, *args, **kwargs)
    return call.outputs
