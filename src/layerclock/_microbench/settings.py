"""How a layer is to be run, as opposed to what it is made of."""

from __future__ import annotations

from dataclasses import dataclass
from numbers import Real
from typing import Any

from layerclock._model.records import Execution


@dataclass(frozen=True)
class Settings:
    input_shape: Any
    execution: Execution
    training: bool
    dtype: Any
    input_gradient: bool

    def __post_init__(self) -> None:
        if self.execution not in ("graph", "xla"):
            raise ValueError(f"execution must be 'graph' or 'xla', not {self.execution!r}.")


def checked_budget(seconds: Any) -> float:
    if isinstance(seconds, bool) or not isinstance(seconds, Real):
        raise TypeError(f"budget must be a number of seconds, not {seconds!r}.")
    if not 0 < float(seconds) < float("inf"):
        raise ValueError(f"budget must be a finite number of seconds above 0, not {seconds}.")
    return float(seconds)
