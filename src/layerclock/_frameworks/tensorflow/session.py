"""The instrumented models of TensorFlow."""

from __future__ import annotations

import weakref
from collections.abc import Hashable
from typing import Any

from layerclock._frameworks.keras.session import KerasSession
from layerclock._frameworks.tensorflow import anatomy, private_tf
from layerclock._frameworks.tensorflow.hooks.op_groups import OpGroup
from layerclock._runtime import positions
from layerclock._runtime.registry import Registry
from layerclock._runtime.scopes import Kind, Scope, Stack
from layerclock._runtime.selection import Selection


class TensorFlowSession(KerasSession):
    def __init__(self, model: Any, selection: Selection) -> None:
        super().__init__(model, selection, anatomy)
        self.weights_device: str | None = None
        self.transitions: dict[Hashable, Any] = {}  # a cache, for `hooks/transitions.py`
        self.traced_functions: weakref.WeakSet[Any] = weakref.WeakSet()  # those that refer to it
        self.untimed_group = OpGroup((Scope(Kind.UNTIMED, untimed=(self,)),), ())
        self.trace_count = private_tf.trace_count()
        self.renewed_step_functions = False
        self.has_seeded_ops = False
        self.modules: list[weakref.ref[Any]] = []  # the plain ones whose classes are hooked
        self.held_modules: list[Any] | None = None  # what those held at the time
        # The modules whose `__call__` is a `tf.function`, by that function as it is bound to them.
        self.compiled_modules: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        strategy = getattr(model, "distribute_strategy", None)
        if strategy is not None and not private_tf.is_default_strategy(strategy):
            self.spread_over(tuple(strategy.extended.worker_devices))

    def drop_caches(self) -> None:
        self.transitions.clear()
        for traced in list(self.traced_functions) if self.stopped else ():
            traced.forget(self)


sessions: Registry[TensorFlowSession] = Registry("TensorFlow and Keras")


def locate(stack: Stack) -> positions.Positions:
    return positions.locate(stack, sessions)
