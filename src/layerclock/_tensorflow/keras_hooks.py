"""Follow Keras into its steps and layers.

The hooks sit on Keras's classes, and no layer is touched. So layers that are built late are seen,
and saving, pickling and cloning find nothing of ours.
"""

from __future__ import annotations

import functools
import weakref
from contextlib import ExitStack
from typing import Any

import keras
import tensorflow as tf

from layerclock._results.sites import MODES, Mode, Shape, Signal
from layerclock._tensorflow import private_keras
from layerclock._tensorflow.cursor import EagerCursor, current_cursor, eager_cursor
from layerclock._tensorflow.frames import Frame, Kind, Visit
from layerclock._tensorflow.gradient_hooks import call_labelled
from layerclock._tensorflow.patching import Function, patch, wrap
from layerclock._tensorflow.session import guarded, sessions

# The mode of the step function that is being made, by the id of its model.
_making: dict[int, Mode] = {}


def install(undo: ExitStack) -> None:
    patch(undo, keras.Layer, "__call__", _call_layer)
    patch(undo, keras.Operation, "__call__", _call_operation)
    private_keras.hook_single_steps(undo, _make_single_step)
    for mode in MODES:
        private_keras.hook_step_function_makers(undo, mode, functools.partial(_make_run, mode))


def renew_step_functions(model: Any) -> bool:
    """Replace the step functions that Keras has cached, and say whether there were any.

    They are made again, not just dropped, since a `fit` may be under way. Tracing stays lazy.
    """
    cached = [mode for mode in MODES if getattr(model, f"{mode}_function", None) is not None]
    for mode in cached:
        setattr(model, f"{mode}_function", None)
        getattr(model, f"make_{mode}_function")()
    return bool(cached)


def _make_run(mode: Mode, original: Function, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    if id(model) not in sessions:
        return original(model, *args, **kwargs)
    name = f"{mode}_function"
    before = getattr(model, name)
    try:
        _making[id(model)] = mode
        result = original(model, *args, **kwargs)
    finally:
        _making.pop(id(model), None)
    if (made := getattr(model, name)) is not before:
        setattr(model, name, wrap(made, functools.partial(_run, weakref.ref(model), mode)))
    return result


def _run(model: weakref.ref[Any], mode: Mode, original: Function, /, *args: Any) -> Any:
    return current_cursor().call(Frame(Kind.RUN, model, mode), original, *args)


def _make_single_step(original: Function, model: Any, step: Function) -> Any:
    step = original(model, step)
    if id(model) not in _making:
        return step
    return wrap(step, functools.partial(_step, weakref.ref(model)))


def _step(model: weakref.ref[Any], original: Function, data: Any) -> Any:
    frame = Frame(Kind.STEP, model, input_shape=_first_shape(data))
    return current_cursor().call(frame, original, data)


def _call_operation(original: Function, operation: Any, /, *args: Any, **kwargs: Any) -> Any:
    if isinstance(operation, keras.Layer) or not private_keras.is_graph_node(operation):
        return original(operation, *args, **kwargs)
    return _call_layer(original, operation, *args, **kwargs)


def _call_layer(original: Function, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    frame = _frame_for(layer, args, kwargs)
    if frame is None:
        return original(layer, *args, **kwargs)

    def call() -> Any:
        visit = current_cursor().visit
        outputs = original(layer, *args, **kwargs)
        _note_outputs(frame, visit, outputs)
        return outputs

    return call_labelled(frame, call)


@guarded
def _frame_for(layer: Any, args: Any, kwargs: Any) -> Frame | None:
    """None for a call that concerns no instrumented model.

    While tracing that cannot be known yet, as the function may later be called from anywhere.
    """
    cursor = current_cursor()
    session = sessions.get(id(layer))
    if session is None and isinstance(cursor, EagerCursor) and not cursor.standings:
        return None
    if private_keras.is_symbolic(args, kwargs):
        return None
    if isinstance(cursor, EagerCursor) and not getattr(layer, "built", True):
        for building in (*eager_cursor().standings, *([session] if session else [])):
            building.journal.signal(Signal.WARM_UP)
    input_shape = _first_shape((args, kwargs)) if session else None
    return Frame(Kind.LAYER, weakref.ref(layer), input_shape=input_shape)


@guarded
def _note_outputs(frame: Frame, visit: Visit, outputs: Any) -> None:
    values = [outputs] if tf.is_tensor(outputs) else keras.tree.flatten(outputs)
    shapes = tuple(map(_shape, values))
    frame.output_shape = shapes[0] if len(shapes) == 1 else shapes
    current_cursor().produced(visit, values)


@guarded
def _first_shape(structure: Any) -> Shape | None:
    shapes = map(_shape, keras.tree.flatten(structure))
    return next((shape for shape in shapes if shape is not None), None)


def _shape(value: Any) -> Shape | None:
    shape = getattr(value, "shape", None)
    if isinstance(shape, tf.TensorShape):
        return None if shape.rank is None else tuple(shape.as_list())
    return tuple(shape) if isinstance(shape, tuple) else None
