"""Follow a step into its phases: input, loss, all-reduce, optimizer and metrics.

Also into vectorised code, which can be timed only as a whole.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np
import tensorflow as tf

from layerclock._patching import Function, patch
from layerclock._results.sites import Phase
from layerclock._tensorflow import gpus, private_tf
from layerclock._tensorflow.cursor import EagerCursor, current_cursor
from layerclock._tensorflow.flavour import Flavour
from layerclock._tensorflow.frames import Frame, Kind
from layerclock._tensorflow.hops import call_inside
from layerclock._tensorflow.scopes import Inside
from layerclock._tensorflow.weave.analysis import SMALL


def install(undo: ExitStack) -> None:
    private_tf.hook_vectorising(undo, _vectorise)
    private_tf.hook_conversions(undo, _convert)
    _hook_phases(undo, {"data": private_tf.data_methods(), "reduce": private_tf.reduce_methods()})


def install_in_keras(undo: ExitStack, flavour: Flavour) -> None:
    _hook_phases(undo, flavour.phase_methods())


def _hook_phases(undo: ExitStack, methods: Mapping[Phase, list[tuple[type, str]]]) -> None:
    for phase, definitions in methods.items():
        for owner, name in definitions:
            patch(undo, owner, name, functools.partial(_in_phase, phase))


def _vectorise(original: Function, /, *args: Any, **kwargs: Any) -> Any:
    with Inside(Frame(Kind.VECTORISED)):
        return original(*args, **kwargs)


def _convert(original: Function, value: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A NumPy batch is copied to the GPU as it becomes a tensor."""
    if type(value) is np.ndarray and value.size > SMALL and gpus.any_visible():
        return _in_phase("data", original, value, *args, **kwargs)
    return original(value, *args, **kwargs)


def _in_phase(phase: Phase, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    cursor = current_cursor()
    place = cursor.visit.place
    outside_steps = isinstance(cursor, EagerCursor) and not cursor.standings
    already = bool(place) and place[-1].kind is Kind.PHASE and place[-1].phase == phase
    if outside_steps or already or (phase == "reduce" and not tf.distribute.has_strategy()):
        return original(*args, **kwargs)
    if phase == "data" and isinstance(cursor, EagerCursor) and place[-1].kind is Kind.RUN:
        session = next(iter(cursor.standings)).session
        return call_inside(session, cursor, Kind.PHASE, {"phase": phase}, original, args, kwargs)
    with Inside(Frame(Kind.PHASE, phase=phase)):
        return original(*args, **kwargs)
