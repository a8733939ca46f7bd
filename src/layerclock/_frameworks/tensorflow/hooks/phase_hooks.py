"""Follow a step into its phases: input, loss, all-reduce, optimizer and metrics.

Also into vectorised code, which can be timed only as a whole.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any, cast

import numpy as np
import tensorflow as tf

from layerclock._frameworks.patching import Function, patch_all
from layerclock._frameworks.tensorflow import gpus, private_tf
from layerclock._frameworks.tensorflow.hooks.scopes import Inside
from layerclock._frameworks.tensorflow.hooks.trackers import EagerTracker, current_tracker
from layerclock._frameworks.tensorflow.hooks.transitions import call_inside
from layerclock._frameworks.tensorflow.markers.analysis import SMALL
from layerclock._frameworks.tensorflow.session import TensorFlowSession, sessions
from layerclock._model.records import Phase
from layerclock._runtime.scopes import Kind, Scope


def install(undo: ExitStack) -> None:
    patch_all(undo, private_tf.VECTORISING, _vectorise)
    patch_all(undo, private_tf.CONVERSIONS, _convert)
    hook_phases(undo, {"data": private_tf.DATA_METHODS, "reduce": private_tf.REDUCE_METHODS})


def hook_phases(undo: ExitStack, methods: Mapping[Phase, list[tuple[type, str]]]) -> None:
    for phase, definitions in methods.items():
        patch_all(undo, definitions, functools.partial(_in_phase, phase))


def _vectorise(original: Function, /, *args: Any, **kwargs: Any) -> Any:
    with Inside(Scope(Kind.OPAQUE)):
        return original(*args, **kwargs)


def _convert(original: Function, value: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A NumPy batch is copied to the GPU as it becomes a tensor."""
    if type(value) is np.ndarray and value.size > SMALL and gpus.any_visible():
        return _in_phase("data", original, value, *args, **kwargs)
    return original(value, *args, **kwargs)


def _in_phase(phase: Phase, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    if phase == "optimizer" and args:  # in the user's own loop, the model does not hold it
        for each in [x for x in list(sessions.values()) if x.selection.costs]:
            each.optimizers[id(args[0])] = args[0]
    tracker = current_tracker()
    stack = tracker.group.stack
    outside_steps = isinstance(tracker, EagerTracker) and not tracker.positions
    already = bool(stack) and stack[-1].kind is Kind.PHASE and stack[-1].phase == phase
    if outside_steps or already or (phase == "reduce" and not tf.distribute.has_strategy()):
        return original(*args, **kwargs)
    if phase == "data" and isinstance(tracker, EagerTracker) and stack[-1].kind is Kind.RUN:
        session = cast(TensorFlowSession, next(iter(tracker.positions)).session)
        return call_inside(session, tracker, Kind.PHASE, {"phase": phase}, original, args, kwargs)
    with Inside(Scope(Kind.PHASE, phase=phase)):
        return original(*args, **kwargs)
