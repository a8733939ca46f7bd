"""`layerclock.lightning.Callback`."""

from __future__ import annotations

import sys
from importlib.util import find_spec
from typing import Any

from layerclock._errors import optional_import
from layerclock._frameworks.torch.trainers.fit import FitCallback

# It has two names. A trainer takes only the callbacks of its own.
_NAMES: list[str] = [
    name for name in ("lightning.pytorch", "pytorch_lightning") if name in sys.modules
]
_DEFAULT = "lightning.pytorch" if find_spec("lightning") else "pytorch_lightning"
_BASES = [optional_import(name, "This callback").Callback for name in _NAMES or [_DEFAULT]]


class Callback(FitCallback, *_BASES):  # type: ignore[misc]
    """Time one `fit`, log each epoch's times to the trainer's loggers, and print the table.

    Args:
        every: As for `layerclock.instrument`.
        depth: As for `layerclock.instrument`.
        only: As for `layerclock.instrument`.
        fused: As for `layerclock.instrument`.
        costs: As for `layerclock.instrument`.
    """

    def on_train_start(self, trainer: Any, model: Any) -> None:
        self._fit.start(model)
        self._fit.begin("fit")

    def on_train_epoch_start(self, *_: Any) -> None:
        self._fit.begin("epoch")

    def on_train_batch_start(self, *_: Any) -> None:
        self._fit.begin("train_batch")

    def on_train_batch_end(self, *_: Any) -> None:
        self._fit.end("train_batch")

    def on_validation_batch_start(self, *_: Any, **__: Any) -> None:
        self._fit.begin("valid_batch")

    def on_validation_batch_end(self, *_: Any, **__: Any) -> None:
        self._fit.end("valid_batch")

    def on_validation_end(self, *_: Any) -> None:
        self._fit.end("valid")

    def on_train_epoch_end(self, trainer: Any, _: Any) -> None:
        self._fit.end("epoch")
        self._log(trainer, is_last=False)

    def on_train_end(self, trainer: Any, _: Any) -> None:
        self._log(trainer, is_last=True)
        self._fit.stop(prints=trainer.is_global_zero)

    def on_exception(self, trainer: Any, *_: Any) -> None:
        if trainer.state.fn == "fit":
            self._fit.stop(prints=trainer.is_global_zero, with_all_ranks=False)

    def _log(self, trainer: Any, is_last: bool) -> None:
        def write(scalars: dict[str, float]) -> None:
            for logger in trainer.loggers:
                logger.log_metrics(scalars, step=trainer.global_step)

        if trainer.loggers and trainer.is_global_zero:
            self._fit.log(write, is_last)
