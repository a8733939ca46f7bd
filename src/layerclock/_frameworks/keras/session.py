"""What is kept of an instrumented Keras model, besides what the runtime keeps."""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

from layerclock._frameworks.keras.library import libraries
from layerclock._frameworks.keras.restore_state import held_by
from layerclock._frameworks.versions import keras_caveats
from layerclock._model.activity import IDLE
from layerclock._model.records import MODES, Mode
from layerclock._model.work import Memory
from layerclock._runtime.layer_node import LayerNode
from layerclock._runtime.layer_tree import Anatomy
from layerclock._runtime.selection import Selection
from layerclock._runtime.session import Session
from layerclock._runtime.weights import bytes_of


class Batch(NamedTuple):
    """A call of a step function, from its begin event on."""

    first_step: int  # within its epoch
    start: float = 0.0
    callback_seconds: float = 0.0  # of the begin event
    in_fit: bool = False


class KerasSession(Session):
    def __init__(self, model: Any, selection: Selection, anatomy: Anatomy) -> None:
        super().__init__(model, selection, anatomy)
        self.fitting = self.validating = self.in_callbacks = False
        self.steps_per_execution = libraries.steps_per_execution(model)
        self.epoch_callback_seconds = 0.0  # of the begin event of the epoch under way
        self.batches: dict[Mode, Batch] = {}  # those under way
        self.steps_done = dict.fromkeys(MODES, 0)  # timed or not
        self.uncounted = dict.fromkeys(MODES, 0)  # the batches whose samples are yet to be counted
        # Those that a backend has seen at work, by id. The model's attributes are looked at too.
        self.optimizers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def with_training_memory(
        self, holders: dict[Hashable, tuple[LayerNode, Memory]]
    ) -> Iterable[tuple[LayerNode, Memory]]:
        return super().with_training_memory(self.with_optimizer_state(holders, {}))

    def with_optimizer_state(
        self,
        holders: dict[Hashable, tuple[LayerNode, Memory]],
        aliases: Mapping[Hashable, Hashable],
    ) -> dict[Hashable, tuple[LayerNode, Memory]]:
        """That of Keras's optimizers. What they keep for no weight, such as a count, is left out.

        `aliases` gives the key of a weight that an optimizer knows by another name.
        """
        held, seen = dict(holders), set[int]()
        for candidate in [*held_by(self.model()), *self.optimizers.values()]:
            for keys, variable in (
                x for each in libraries for x in each.optimizer_state(candidate)
            ):
                key = next((x for each in keys if (x := aliases.get(each, each)) in held), None)
                if key is not None and id(variable) not in seen:
                    seen.add(id(variable))
                    node, memory = held[key]
                    size = memory.optimizer + bytes_of(variable.shape, variable.dtype)
                    held[key] = node, replace(memory, optimizer=size)
        return held

    def caveats(self) -> list[str]:
        library = libraries.of(self.model())
        return [*super().caveats(), *(keras_caveats(library.module) if library else ())]

    def advice(self) -> str:
        return "Run fit, evaluate, predict or your own loop first."

    def note_step_function(self, model: Any, mode: Mode) -> None:
        """Keras has just made it, with the settings that the model has now."""
        self.steps_per_execution = libraries.steps_per_execution(model)

    def is_in_fit(self, mode: Mode) -> bool:
        """Whether the step function that is called now runs a batch of a `fit`."""
        return (batch := self.batches.get(mode)) is not None and batch.in_fit

    def begin_fit(self) -> None:
        self.fitting = True
        self.journal.lifecycle.begin("fit")
        self.activities.begin_loop("train")
        self.uncounted["train"] = 0

    def take_over(self, previous: KerasSession) -> None:
        """From the session that this one replaces, perhaps in the middle of a `fit`."""
        self.fitting, self.steps_done = previous.fitting, previous.steps_done
        if loop := previous.activities.loop:
            self.activities.begin_loop(loop)

    def count_samples(self, mode: Mode, samples: float | None = None) -> None:
        """Those since the start of the epoch or the loop. By default, as Keras has counted them."""
        steps, self.uncounted[mode] = self.uncounted[mode], 0
        if steps and self.steps_per_execution == 1 and len(self.replicas) == 1:
            library = libraries.of(model := self.model())
            if samples := samples or (library.samples_seen(model) if library else None):
                self.journal.batches.add_samples(mode, samples, steps)

    def start_window(self, is_fit: bool) -> None:
        """Record from the batch that is about to run, and nothing of what came before."""
        self.clear()
        self.journal.lifecycle.abandon()
        self.fitting = is_fit

    def end_fit(self) -> None:
        self.fitting = self.validating = False
        self.batches.clear()
        self.journal.lifecycle.end("fit")
        self.activities.resume(IDLE)


Sessions: TypeAlias = Mapping[int, KerasSession]
