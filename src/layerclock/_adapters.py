"""Pick the adapter for a model, importing no framework that the user has not."""

from __future__ import annotations

import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

from layerclock._errors import optional_import, unsupported_versions
from layerclock._results.profile import Profile
from layerclock._results.selection import Selection
from layerclock._results.sites import Mode
from layerclock._support import check_keras, check_tensorflow

_TENSORFLOW_ADAPTER = "layerclock._tensorflow.adapter"


class Adapter(Protocol):
    def instrument(self, model: Any, selection: Selection) -> None: ...
    def report(self, model: Any, mode: Mode | None) -> Profile: ...
    def reset(self, model: Any) -> None: ...
    def remove(self, model: Any) -> None: ...


def adapter_for(model: object) -> Adapter:
    if _is_a(model, "keras", "Layer"):
        check_keras(sys.modules["keras"])
    elif not _is_a(model, "tensorflow", "Module"):
        given = (
            f"the class {model.__name__}, not an instance of it"
            if isinstance(model, type)
            else f"a {type(model).__module__}.{type(model).__qualname__}"
        )
        raise TypeError(f"layerclock needs a Keras model or a tf.Module, and was given {given}.")
    return tensorflow_adapter()


def _is_a(model: object, module: str, name: str) -> bool:
    return isinstance(model, getattr(sys.modules.get(module), name, ()))


def tensorflow_adapter() -> Adapter:
    check_tensorflow()
    try:
        from layerclock._tensorflow import adapter, flavours
    except (ImportError, AttributeError) as error:
        raise unsupported_versions(error) from error
    flavours.refresh()
    return adapter


def callback_class() -> Any:
    """Keras 3's kind of callback, which tf_keras takes too."""
    check_tensorflow()
    if "tf_keras" not in sys.modules:
        check_keras(optional_import("keras", "layerclock.Callback"))
    tensorflow_adapter()
    from layerclock._tensorflow.keras_callback import Callback

    return Callback


def require_tensorflow_model(model: object, purpose: str) -> None:
    if adapter_for(model) is not sys.modules.get(_TENSORFLOW_ADAPTER):
        raise TypeError(f"{purpose} works on Keras and TensorFlow only. Use instrument and report.")


def open_scope(region: str | None) -> AbstractContextManager[object]:
    """The block of a region, or with None, of a step. Nothing, until a model is instrumented."""
    adapter = sys.modules.get(_TENSORFLOW_ADAPTER)
    return adapter.open_scope(region) if adapter else nullcontext()
