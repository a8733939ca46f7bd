"""Follow the calls of plain `tf.Module`s, which have no common `__call__` to hook."""

from __future__ import annotations

import functools
import inspect
import weakref
from contextlib import ExitStack
from typing import Any

from layerclock._frameworks.patching import Function, patch, replace
from layerclock._frameworks.tensorflow import anatomy, private_tf
from layerclock._frameworks.tensorflow.hooks.scopes import LayerCall
from layerclock._frameworks.tensorflow.session import TensorFlowSession, sessions
from layerclock._runtime.registry import guarded


@guarded
def hook_modules_of(session: TensorFlowSession) -> None:
    session.tree.grow(session.tree.root)
    for module in session.tree.members():
        if not (anatomy.is_plain_module(module) and callable(module)):
            continue
        owner = next(each for each in type(module).__mro__ if "__call__" in vars(each))
        method = vars(owner)["__call__"]
        if isinstance(method, private_tf.TfFunction):  # it must stay in place, to be saved
            session.compiled_modules[module.__call__] = weakref.ref(module)
            sessions.install(_hook_functions)
        elif inspect.isfunction(method):
            sessions.install(_hook_class, owner)


def _hook_functions(undo: ExitStack) -> None:
    patch(undo, private_tf.TfFunction, "__call__", _call_function)


class _ModuleCall(LayerCall):
    def __init__(self, module: Any, args: Any, kwargs: Any) -> None:
        # A module may make its parts in its first call. TensorFlow then traces a second time.
        session = sessions.get(id(module))
        if session and (session.module_scans < 3 or not private_tf.executing_eagerly()):
            session.module_scans += 1
            hook_modules_of(session)
        super().__init__(module, args, kwargs)


def _hook_class(undo: ExitStack, owner: type) -> None:
    """The stand-in calls `method` itself, so AutoGraph converts both or neither, as it would."""
    method = vars(owner)["__call__"]

    @functools.wraps(method)
    def call_module(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        with _ModuleCall(module, args, kwargs) as call:
            call.outputs = method(module, *args, **kwargs)
        return call.outputs

    replace(undo, owner, "__call__", call_module)


def _call_function(original: Function, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    references = (each.compiled_modules.get(function) for each in list(sessions.values()))
    reference = next(filter(None, references), None)
    if reference is None or (module := reference()) is None:
        return original(function, *args, **kwargs)
    with _ModuleCall(module, args, kwargs) as call:
        call.outputs = original(function, *args, **kwargs)
    return call.outputs
