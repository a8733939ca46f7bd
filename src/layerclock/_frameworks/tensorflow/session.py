"""The instrumented models of TensorFlow."""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Iterable
from dataclasses import replace
from typing import Any

from layerclock._frameworks.keras.session import KerasSession
from layerclock._frameworks.tensorflow import anatomy, private_tf
from layerclock._frameworks.tensorflow.costs.probe import TensorFlowProbe
from layerclock._frameworks.tensorflow.costs.state import Counting
from layerclock._frameworks.tensorflow.hooks.op_groups import OpGroup
from layerclock._model.profile import Profile
from layerclock._model.records import Mode
from layerclock._model.work import Memory
from layerclock._runtime import positions
from layerclock._runtime.layer_node import LayerNode
from layerclock._runtime.registry import Registry
from layerclock._runtime.roofline import Probe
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
        # By a variable's id, its layer if that has a large weight, for `hooks/update_hooks.py`.
        self.large_layers: dict[Hashable, weakref.ref[Any] | None] = {}
        self.counting = Counting(selection.costs)
        strategy = getattr(model, "distribute_strategy", None)
        if strategy is not None and not private_tf.is_default_strategy(strategy):
            self.spread_over(tuple(strategy.extended.worker_devices))

    def report(self, mode: Mode | None, in_passing: bool = False) -> Profile:
        for count in [] if in_passing else list(self.counting.open.values()):
            count.publish()
        return super().report(mode, in_passing)

    def clear(self) -> None:
        """Freezing a layer changes an eager step's work, with no new trace to show for it."""
        super().clear()
        if self.selection.costs and self.counting.trained != self.trained():
            for count in list(self.counting.open.values()):
                count.abandon()
            self.counts.clear()
            for traced in list(self.traced_functions):
                traced.counted_for.discard(self)

    def trained(self) -> set[Hashable]:
        """The keys of the weights that are not frozen."""
        return {key for key, (_, memory) in self.holders().items() if memory.gradients}

    def note_step_function(self, model: Any, mode: Mode) -> None:
        super().note_step_function(model, mode)
        self.counting.changed.add(mode)

    def with_training_memory(
        self, holders: dict[Hashable, tuple[LayerNode, Memory]]
    ) -> Iterable[tuple[LayerNode, Memory]]:
        """An optimizer with state for each element makes a sparse gradient dense."""
        weights = anatomy.weights_of(self.model())
        held = self.with_optimizer_state(
            holders, {private_tf.variable_id(x): id(x) for x in weights}
        )
        for key, size in self.counting.sparse_gradients.items():
            if key in held and held[key][1].gradients and not held[key][1].optimizer:
                held[key] = held[key][0], replace(held[key][1], gradients=size)
        return held.values()

    def probe(self, profile: Profile) -> Probe | None:
        return TensorFlowProbe(profile.device) if private_tf.executing_eagerly() else None

    def drop_caches(self) -> None:
        for count in list(self.counting.open.values()) if self.stopped else ():
            count.abandon()
        self.transitions.clear()
        for traced in list(self.traced_functions) if self.stopped else ():
            traced.forget(self)


sessions: Registry[TensorFlowSession] = Registry("TensorFlow and Keras")


def locate(stack: Stack) -> positions.Positions:
    return positions.locate(stack, sessions)
