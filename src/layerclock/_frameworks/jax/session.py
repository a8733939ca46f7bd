"""The instrumented models of JAX."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from layerclock._frameworks.jax import handlers, queue
from layerclock._frameworks.jax.probe import JaxProbe
from layerclock._frameworks.keras.session import KerasSession
from layerclock._model.profile import Profile
from layerclock._model.records import Signal
from layerclock._model.work import Memory
from layerclock._runtime.layer_node import LayerNode
from layerclock._runtime.layer_tree import Anatomy
from layerclock._runtime.registry import Registry
from layerclock._runtime.roofline import Probe
from layerclock._runtime.selection import Selection

_OUTSIDE_JIT = (
    "Put jax.jit around the whole step, with jax.grad inside it. In Keras, compile the model with "
    "jit_compile=True and without run_eagerly."
)
_STATE_UNSEEN = (
    "The optimizer runs outside the step, so the memory lacks its state. Put both jitted "
    "functions in a `with layerclock.step():` block."
)
_EVEN_SHARDS = (
    "FLOPs and saved tensors are those of one device, if the {} share them evenly. Weights and the "
    "optimizer's state are given whole."
)


class JaxSession(KerasSession):
    """Its model is a Keras model, or the outline of a Flax or Equinox one."""

    def __init__(self, model: Any, selection: Selection, anatomy: Anatomy) -> None:
        super().__init__(model, selection, anatomy)
        self.outline: Any = None  # keeps that alive: the user's module may be replaced by each step
        self.runs_on: queue.Devices = (queue.default_device(),)  # one for each replica
        self._unnamed_gpus: list[Any] = []
        self.latest_results: dict[int, Any] = {}  # a small one for each thread, to wait for
        self.ran_without_jit = self.was_transformed_without_jit = False
        self.earlier_executables: dict[str, None] = {}  # the names of those that may hold it
        # An outline has no optimizer, so this is what the last step with one has shown.
        self.training_memory: dict[Hashable, Memory] = {}
        self.may_update_apart = False  # some jitted function holds an optimizer and no model
        self.counted_devices = 1

    def move_to(self, devices: queue.Devices) -> None:
        """Those of the program that runs next."""
        if len(devices) > 1:
            self.spread_over(tuple(f"{x.platform}:{x.local_hardware_id}" for x in devices))
        self.runs_on = devices
        self._unnamed_gpus = [each for each in devices if each.platform != "cpu"]

    def name_streams(self) -> None:
        if self._unnamed_gpus:
            self._unnamed_gpus = [x for x in self._unnamed_gpus if not handlers.name_stream(x)]

    def write(self, replica: int, stamps: Sequence[int]) -> None:
        """Record them when that replica's device has done the work that it has been given."""
        if replica < len(self.runs_on):
            queue.write(self.runs_on, replica, stamps)

    def activity_writer(self) -> Callable[[int], None]:
        def write(tag: int) -> None:
            with queue.Batch():
                for index, channel in enumerate(self._channels):
                    self.write(index, (channel, Signal.ACTIVITY, tag))

        return write

    def wait(self) -> None:
        results, self.latest_results = self.latest_results, {}
        queue.wait_for(self.runs_on, list(results.values()))
        self.name_streams()

    def holders(self) -> dict[Hashable, tuple[LayerNode, Memory]]:
        seen = self.training_memory if self.outline is not None else {}
        return {key: (node, seen.get(key, x)) for key, (node, x) in super().holders().items()}

    def probe(self, profile: Profile) -> Probe | None:
        return JaxProbe(self.runs_on[0])

    def weight_shapes(self) -> set[tuple[int, ...]]:
        if self.outline is not None:
            return {shape for part in self.outline.members() for shape in part.shapes.values()}
        return {tuple(each.shape) for each in getattr(self.model(), "trainable_weights", ())}

    def advice(self) -> str:
        if self.ran_without_jit:
            reasons = [f"It has run without jax.jit, op by op, which is not timed. {_OUTSIDE_JIT}"]
        elif self.outline is not None:
            reasons = ["Run a jitted step with a model of the same class and sizes first."]
        else:
            reasons = [super().advice()]
        return " ".join([*self._unseen(), *reasons])

    def caveats(self) -> list[str]:
        notes = [*super().caveats(), *self._unseen()]
        if self.was_transformed_without_jit:
            notes.append(f"Calls under grad or vmap outside jax.jit are not timed. {_OUTSIDE_JIT}")
        trains = self.may_update_apart and any(x.has_backward for x in self.counts.all())
        if trains and self.outline is not None and not self.training_memory:
            notes.append(_STATE_UNSEEN)
        if self.counted_devices > 1:
            notes.append(_EVEN_SHARDS.format(self.counted_devices))
        return notes

    def _unseen(self) -> list[str]:
        return [
            f"{name!r} was lowered ahead of time, before instrument(), so its runs are not timed. "
            "If it holds the model, lower and compile it again."
            for name in list(self.earlier_executables)
        ]


sessions: Registry[JaxSession] = Registry("JAX")
