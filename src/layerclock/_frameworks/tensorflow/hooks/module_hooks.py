"""Follow the calls of plain `tf.Module`s, which have no common `__call__` to hook."""

from __future__ import annotations

import functools
import inspect
import weakref
from contextlib import ExitStack
from typing import Any

import tensorflow as tf

from layerclock._frameworks.keras.library import leaves_of
from layerclock._frameworks.patching import Function, Patch, defining_class, patch
from layerclock._frameworks.tensorflow import anatomy, private_tf
from layerclock._frameworks.tensorflow.hooks.scopes import LayerCall
from layerclock._frameworks.tensorflow.session import TensorFlowSession, sessions
from layerclock._runtime.registry import guarded


@guarded
def hook_modules_of(session: TensorFlowSession) -> None:
    """Call it again whenever the model may have new parts, which may be of new classes."""
    if _held_modules(session.modules) == session.held_modules:
        return
    session.tree.refresh()
    modules = list(filter(anatomy.is_plain_module, session.tree.members()))
    session.modules = list(map(weakref.ref, modules))
    session.held_modules = _held_modules(session.modules)
    for module in modules:
        if isinstance(_hook_call_of(module), private_tf.TfFunction):
            session.compiled_modules[module.__call__] = weakref.ref(module)
            sessions.install(_hook_functions)
    sessions.install(_hook_constructor)


@guarded
def _hook_call_of(module: Any) -> Any:
    """Return its `__call__`. One that is a `tf.function` must stay in place, to be saved."""
    owner = defining_class(type(module), "__call__")
    if inspect.isfunction(method := owner and vars(owner)["__call__"]):
        sessions.install(_hook_class, owner)
    return method


def _hook_constructor(undo: ExitStack) -> None:
    """A new part may be called from outside the model, before the model is looked at again."""

    def construct(original: Function, module: Any, /, *args: Any, **kwargs: Any) -> None:
        original(module, *args, **kwargs)
        if not hasattr(type(module), "call"):  # else it is a layer of tf_keras
            _hook_call_of(module)

    patch(undo, tf.Module, "__init__", construct)


def _held_modules(modules: list[weakref.ref[Any]]) -> list[tuple[int, type]]:
    """Much quicker than TensorFlow's own walk of the attributes."""
    values = [list(vars(module).values()) for each in modules if (module := each()) is not None]
    return [(id(each), type(each)) for each in leaves_of(values) if isinstance(each, tf.Module)]


def _hook_functions(undo: ExitStack) -> None:
    patch(undo, private_tf.TfFunction, "__call__", _call_function)


class _ModuleCall(LayerCall):
    def __init__(self, module: Any, args: Any, kwargs: Any, hook: Patch | None = None) -> None:
        if hook and hook.is_buried:
            return
        if session := sessions.get(id(module)):
            hook_modules_of(session)
        super().__init__(module, args, kwargs)


def _hook_class(undo: ExitStack, owner: type) -> None:
    """The stand-in calls `method` itself, so AutoGraph converts both or neither, as it would."""
    hook = Patch(undo, owner, "__call__")
    method = hook.original

    @functools.wraps(method)
    def call_module(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        with _ModuleCall(module, args, kwargs, hook) as call:
            call.outputs = method(module, *args, **kwargs)
        return call.outputs

    hook.apply(call_module)


def _call_function(original: Function, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    references = (each.compiled_modules.get(function) for each in list(sessions.values()))
    reference = next(filter(None, references), None)
    if reference is None or (module := reference()) is None:
        return original(function, *args, **kwargs)
    with _ModuleCall(module, args, kwargs) as call:
        call.outputs = original(function, *args, **kwargs)
    return call.outputs
