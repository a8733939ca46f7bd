"""`layerclock.transformers.Callback`."""

from __future__ import annotations

import sys
from typing import Any

from layerclock._errors import optional_import
from layerclock._frameworks.torch.trainers.fit import FitCallback

_TRANSFORMERS = optional_import("transformers", "This callback")


class Callback(FitCallback, _TRANSFORMERS.TrainerCallback):  # type: ignore[misc, name-defined]
    """Time one `train`, log each epoch's times through the `Trainer`, and print the table.

    Args:
        every: As for `layerclock.instrument`.
        depth: As for `layerclock.instrument`.
        only: As for `layerclock.instrument`.
        fused: As for `layerclock.instrument`.
        costs: As for `layerclock.instrument`.
    """

    def on_train_begin(self, *_: Any, model: Any = None, **__: Any) -> None:
        self._fit.start(model)
        self._fit.begin("fit")

    def on_epoch_begin(self, *_: Any, **__: Any) -> None:
        self._fit.begin("epoch")

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._fit.begin("train_batch")

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._fit.end("train_batch")

    def on_prediction_step(self, *_: Any, **__: Any) -> None:
        """Evaluation has events only after its work."""
        self._fit.begin("valid_batch", since_last_event=True)
        self._fit.end("valid_batch")

    def on_evaluate(self, *_: Any, **__: Any) -> None:
        self._fit.end("valid")

    def on_epoch_end(self, args: Any, state: Any, control: Any, **__: Any) -> None:
        """The epoch's span stays open, as its evaluation comes after this."""
        self._log(state, control, is_last=control.should_training_stop)
        self._fit.end("train")

    def on_train_end(self, args: Any, state: Any, control: Any, **__: Any) -> None:
        self._fit.stop(prints=state.is_world_process_zero)

    def _log(self, state: Any, control: Any, is_last: bool) -> None:
        if state.is_world_process_zero and (trainer := _calling_trainer()):
            should_log = control.should_log  # logging clears it, and the loss may be due
            self._fit.log(trainer.log, is_last)
            control.should_log = should_log


def _calling_trainer() -> Any:
    """A callback is not told whose it is."""
    frame = sys._getframe()
    while frame.f_back:
        frame = frame.f_back
        if isinstance(trainer := frame.f_locals.get("self"), _TRANSFORMERS.Trainer):
            return trainer
    return None
