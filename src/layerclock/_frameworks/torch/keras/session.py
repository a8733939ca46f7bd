"""What is kept of a Keras model on PyTorch."""

from __future__ import annotations

from typing import Any

from layerclock import _core
from layerclock._frameworks.keras.session import KerasSession
from layerclock._frameworks.torch import anatomy
from layerclock._frameworks.torch.session import IN_WHOLE, TorchSession
from layerclock._model.records import Mode
from layerclock._runtime.registry import guarded
from layerclock._runtime.scopes import Kind, Scope
from layerclock._runtime.selection import Selection

_WHOLE = (
    "With jit_compile=True on PyTorch, a step is timed as a whole, under 'other'. For its layers "
    "and phases, compile the model with jit_compile=False."
)


class TorchKerasSession(KerasSession, TorchSession):
    def __init__(self, model: Any, selection: Selection) -> None:
        super().__init__(model, selection, anatomy)
        self.compiled_modes: set[Mode] = set()  # whose step functions run under torch.compile
        self._trainer_ran_last = False

    @property
    def is_in_own_loop(self) -> bool:
        """A model may go back and forth between `fit` and a loop of the user's own."""
        in_trainer = self._trainer_ran_last or self.activities.loop is not None
        return super().is_in_own_loop and not in_trainer

    def note_start(self, scope: Scope) -> None:
        if scope.kind in (Kind.RUN, Kind.LAYER):
            self._trainer_ran_last = scope.kind is Kind.RUN
        else:
            super().note_start(scope)

    def note_step_function(self, model: Any, mode: Mode) -> None:
        super().note_step_function(model, mode)
        self.compiled_modes.discard(mode)
        if model.jit_compile and not model.run_eagerly:
            self.compiled_modes.add(mode)

    def take_over(self, previous: KerasSession) -> None:
        super().take_over(previous)
        if isinstance(previous, TorchKerasSession):
            self.compiled_modes = previous.compiled_modes

    @guarded
    def note_timed_whole(self, is_whole: bool) -> None:
        """Say so in the report and in each row, for as long as the steps are compiled."""
        if is_whole == (_WHOLE in self.compile_notes):
            return
        self.forget_compiled()
        if is_whole:
            self.tree.refresh()
            self.compile_notes[_WHOLE] = None
            for node in self.tree.root.descendants():
                node.caveat = node.caveat or IN_WHOLE

    def describe(self) -> Any:
        """The cursor cannot see that a Keras layer has moved, so it learns its calls again."""
        before = self.tree.depths()
        description = super().describe()
        if self.tree.depths() != before:
            _core.forget_calls()
        return description
