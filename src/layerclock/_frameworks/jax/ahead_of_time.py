"""Time a function that the user has lowered and compiled themselves, or else name it."""

from __future__ import annotations

import weakref
from contextlib import ExitStack
from typing import Any

import jax
from jax.stages import Compiled, Lowered, Traced

from layerclock._frameworks.jax import private_jax, programs
from layerclock._frameworks.jax.session import sessions
from layerclock._frameworks.patching import Function, patch
from layerclock._runtime.registry import guarded


class _Origin:
    """What is needed to lower and compile a function again."""

    def __init__(self, traced: Any, lowering: dict[str, Any]) -> None:
        self.traced, self.lowering = traced, lowering
        self.parameters = private_jax.parameters_of(traced)
        self.models = set(sessions)  # those whose layers it has labels for


_lowered: weakref.WeakKeyDictionary[Any, _Origin] = weakref.WeakKeyDictionary()
# With the arguments of `compile`, and the executables of the marked copies by their names.
_compiled: weakref.WeakKeyDictionary[Any, tuple[_Origin, Any, Any, dict[str, Any]]]
_compiled = weakref.WeakKeyDictionary()
_checked: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


def install(undo: ExitStack) -> None:
    patch(undo, Traced, "lower", _lower)
    patch(undo, Lowered, "compile", _compile)
    patch(undo, Compiled, "__call__", _call)


def _lower(original: Function, traced: Any, /, **options: Any) -> Any:
    lowered = original(traced, **options)
    _lowered[lowered] = _Origin(traced, options)
    return lowered


def _compile(original: Function, lowered: Any, /, *args: Any, **kwargs: Any) -> Any:
    compiled = original(lowered, *args, **kwargs)
    if origin := _lowered.get(lowered):
        _compiled[compiled] = origin, args, kwargs, {}
    return compiled


def _call(original: Function, compiled: Any, /, *args: Any, **kwargs: Any) -> Any:
    if _checked.get(compiled) != sessions.changes:
        _checked[compiled] = sessions.changes
        _name_if_unseen(compiled)
    if compiled not in _compiled:
        return original(compiled, *args, **kwargs)
    origin, how, options, copies = _compiled[compiled]
    outputs = None

    def run(changes: dict[str, Any], _: bool) -> Any:
        nonlocal outputs
        if changes and changes["name"] not in copies:
            lowered = private_jax.with_parameters(origin.traced, changes).lower(**origin.lowering)
            copies[changes["name"]] = lowered.compile(*how, **options)
        outputs = original(copies[changes["name"]] if changes else compiled, *args, **kwargs)
        return jax.tree.leaves(outputs)

    if programs.call(origin.parameters, run) is None:
        return original(compiled, *args, **kwargs)
    return outputs


@guarded
def _name_if_unseen(compiled: Any) -> None:
    """One that is given other weights than a model's does not hold that model, as a rule."""
    seen = _compiled[compiled][0].models if compiled in _compiled else set()
    shapes = {each.shape for each in jax.tree.leaves(compiled.args_info)}
    for key, session in list(sessions.items()):
        if key not in seen and (len(shapes) < 2 or session.weight_shapes() <= shapes):
            session.earlier_executables[private_jax.name_of(compiled)] = None
