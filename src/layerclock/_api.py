"""The public functions. Each picks the adapter for a model and hands over."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any, Protocol, TypeVar

from layerclock._errors import LayerclockError
from layerclock._results.profile import Profile
from layerclock._results.selection import Selection
from layerclock._results.sites import MODES, Mode

Model = TypeVar("Model")


class _Adapter(Protocol):
    def instrument(self, model: Any, selection: Selection) -> None: ...
    def report(self, model: Any, mode: Mode | None) -> Profile: ...
    def reset(self, model: Any) -> None: ...
    def remove(self, model: Any) -> None: ...


def instrument(
    model: Model, *, depth: int | None = None, only: str | Iterable[str] | None = None
) -> Model:
    """Start timing the layers of `model`, and return that same model.

    Calling it again replaces the settings and starts a new recording.

    Args:
        model: A Keras model on the TensorFlow backend, built or not, compiled or not.
        depth: Time layers down to this level of nesting; 1 is the model's own layers.
        only: Time just the layers whose path, such as "block/conv", matches a glob pattern.
    """
    _adapter_for(model).instrument(model, Selection.parse(depth, only))
    return model


def report(model: object, mode: Mode | None = None) -> Profile:
    """Return a snapshot of what has been timed so far. Training may still be running.

    Args:
        model: An instrumented model.
        mode: "train", "test" or "predict". By default the first of these that ran.
    """
    if mode is not None and mode not in MODES:
        raise ValueError(f"mode must be 'train', 'test' or 'predict', not {mode!r}.")
    return _adapter_for(model).report(model, mode)


def reset(model: object) -> None:
    """Forget what was recorded for `model`, and keep timing it."""
    _adapter_for(model).reset(model)


def remove(model: object) -> None:
    """Stop timing `model` and forget what was recorded. Does nothing if it is not instrumented."""
    _adapter_for(model).remove(model)


def _adapter_for(model: object) -> _Adapter:
    keras = sys.modules.get("keras")  # whoever has a Keras model has imported Keras
    if keras is None or not isinstance(model, keras.Layer):
        given = (
            f"the class {model.__name__}, not an instance of it"
            if isinstance(model, type)
            else f"a {type(model).__module__}.{type(model).__qualname__}"
        )
        raise TypeError(f"layerclock needs a Keras 3 model, and was given {given}.")
    if (backend := keras.backend.backend()) != "tensorflow":
        raise LayerclockError(
            f"layerclock times Keras on TensorFlow, and this Keras runs on {backend!r}. "
            "Set KERAS_BACKEND=tensorflow before importing Keras."
        )
    from layerclock._tensorflow import adapter

    return adapter
