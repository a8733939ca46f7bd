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


class _Hooked:
    """Classes are hooked as their modules turn up, and all are restored together."""

    def __init__(self) -> None:
        self.undo = ExitStack()
        self.classes: set[type] = set()
        # The modules whose `__call__` is a `tf.function`, by that function as it is bound to them.
        self.compiled: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()

    def restore(self) -> None:
        self.undo.close()
        self.classes.clear()
        self.compiled.clear()


_hooked = _Hooked()


def install(undo: ExitStack) -> None:
    undo.callback(_hooked.restore)


@guarded
def hook_modules_of(session: TensorFlowSession) -> None:
    session.tree.grow(session.tree.root)
    for module in session.tree.members():
        if not (anatomy.is_plain_module(module) and callable(module)):
            continue
        owner = next(each for each in type(module).__mro__ if "__call__" in vars(each))
        method = vars(owner)["__call__"]
        if isinstance(method, private_tf.TfFunction):  # it must stay in place, to be saved
            _hooked.compiled[module.__call__] = weakref.ref(module)
            if private_tf.TfFunction not in _hooked.classes:
                _hooked.classes.add(private_tf.TfFunction)
                patch(_hooked.undo, private_tf.TfFunction, "__call__", _call_function)
        elif inspect.isfunction(method) and owner not in _hooked.classes:
            _hooked.classes.add(owner)
            replace(_hooked.undo, owner, "__call__", _stand_in(method))


class _ModuleCall(LayerCall):
    def __init__(self, module: Any, args: Any, kwargs: Any) -> None:
        # A module may make its parts in its first call. TensorFlow then traces a second time.
        session = sessions.get(id(module))
        if session and (session.module_scans < 3 or not private_tf.executing_eagerly()):
            session.module_scans += 1
            hook_modules_of(session)
        super().__init__(module, args, kwargs)


def _stand_in(method: Function) -> Function:
    """It calls `method` itself, so AutoGraph converts either both or neither, as it would have."""

    @functools.wraps(method)
    def call_module(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        with _ModuleCall(module, args, kwargs) as call:
            call.outputs = method(module, *args, **kwargs)
        return call.outputs

    return call_module


def _call_function(original: Function, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    reference = _hooked.compiled.get(function)
    if reference is None or (module := reference()) is None:
        return original(function, *args, **kwargs)
    with _ModuleCall(module, args, kwargs) as call:
        call.outputs = original(function, *args, **kwargs)
    return call.outputs
