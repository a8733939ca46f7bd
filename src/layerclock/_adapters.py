"""Pick the adapter for a model, importing no framework that the user has not."""

from __future__ import annotations

import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

from layerclock._errors import LayerclockError, unsupported_versions
from layerclock._results.profile import Profile
from layerclock._results.selection import Selection
from layerclock._results.sites import Mode

_TENSORFLOW_ADAPTER = "layerclock._tensorflow.adapter"


class Adapter(Protocol):
    def instrument(self, model: Any, selection: Selection) -> None: ...
    def report(self, model: Any, mode: Mode | None) -> Profile: ...
    def reset(self, model: Any) -> None: ...
    def remove(self, model: Any) -> None: ...


def adapter_for(model: object) -> Adapter:
    keras, tf = sys.modules.get("keras"), sys.modules.get("tensorflow")
    if keras is not None and isinstance(model, getattr(keras, "Layer", ())):
        require_tensorflow_backend()
    elif tf is None or not isinstance(model, tf.Module):
        given = (
            f"the class {model.__name__}, not an instance of it"
            if isinstance(model, type)
            else f"a {type(model).__module__}.{type(model).__qualname__}"
        )
        raise TypeError(f"layerclock needs a Keras model or a tf.Module, and was given {given}.")
    elif any(each.__module__.startswith("tf_keras.") for each in type(model).__mro__):
        raise LayerclockError("layerclock times Keras 3, not tf_keras. Build the model with keras.")
    try:
        from layerclock._tensorflow import adapter
    except (ImportError, AttributeError) as error:
        raise unsupported_versions(error) from error
    return adapter


def require_tensorflow_model(model: object, purpose: str) -> None:
    if adapter_for(model) is not sys.modules.get(_TENSORFLOW_ADAPTER):
        raise TypeError(f"{purpose} works on Keras and TensorFlow only. Use instrument and report.")


def require_tensorflow_backend() -> None:
    import keras

    if (backend := keras.backend.backend()) != "tensorflow":
        raise LayerclockError(
            f"layerclock times Keras on TensorFlow, and this Keras runs on {backend!r}. "
            "Set KERAS_BACKEND=tensorflow before importing Keras."
        )


def open_scope(region: str | None) -> AbstractContextManager[object]:
    """The block of a region, or with None, of a step. Nothing, until a model is instrumented."""
    adapter = sys.modules.get(_TENSORFLOW_ADAPTER)
    return adapter.open_scope(region) if adapter else nullcontext()
