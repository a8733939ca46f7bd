"""Pick the adapter for a model, importing no framework that the user has not."""

from __future__ import annotations

import sys
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any, Protocol

from layerclock._errors import optional_import, unsupported_versions
from layerclock._frameworks.versions import check_keras, check_tensorflow, check_torch
from layerclock._model.profile import Profile
from layerclock._model.records import Mode
from layerclock._runtime.selection import Selection

_TENSORFLOW_ADAPTER = "layerclock._frameworks.tensorflow.adapter"
_TORCH_ADAPTER = "layerclock._frameworks.torch.adapter"


class Adapter(Protocol):
    def instrument(self, model: Any, selection: Selection) -> None: ...
    def report(self, model: Any, mode: Mode | None) -> Profile: ...
    def reset(self, model: Any) -> None: ...
    def remove(self, model: Any) -> None: ...


def adapter_for(model: object) -> Adapter:
    if _is_a(model, "keras", "Layer"):  # which on another backend is a PyTorch module too
        check_keras(sys.modules["keras"])
    elif _is_a(model, "torch.nn", "Module"):
        return torch_adapter()
    elif _is_a(model, "fastai.learner", "Learner"):
        return fastai_adapter()
    elif not _is_a(model, "tensorflow", "Module"):
        given = (
            f"the class {model.__name__}, not an instance of it"
            if isinstance(model, type)
            else f"a {type(model).__module__}.{type(model).__qualname__}"
        )
        raise TypeError(
            "layerclock needs a Keras model or a tf.Module, a torch.nn.Module or a fastai Learner, "
            f"and was given {given}."
        )
    return tensorflow_adapter()


def _is_a(model: object, module: str, name: str) -> bool:
    return isinstance(model, getattr(sys.modules.get(module), name, ()))


def tensorflow_adapter() -> Adapter:
    check_tensorflow()
    try:
        from layerclock._frameworks.keras import libraries
        from layerclock._frameworks.tensorflow import adapter
    except (ImportError, AttributeError) as error:
        raise unsupported_versions("TensorFlow and Keras", error) from error
    libraries.refresh()
    return adapter


def torch_adapter() -> Adapter:
    check_torch()
    try:
        from layerclock._frameworks.torch import adapter
    except (ImportError, AttributeError) as error:
        raise unsupported_versions("PyTorch", error) from error
    return adapter


def fastai_adapter() -> Adapter:
    optional_import("fastai", "Timing a learner")
    torch_adapter()
    from layerclock._frameworks.torch.fastai import adapter as found

    return found


def callback_class() -> Any:
    """Keras 3's kind of callback, which tf_keras takes too."""
    check_tensorflow()
    if "tf_keras" not in sys.modules:
        check_keras(optional_import("keras", "layerclock.Callback"))
    tensorflow_adapter()
    from layerclock._frameworks.keras.callback import Callback

    return Callback


def require_tensorflow_model(model: object, purpose: str) -> None:
    if adapter_for(model) is not sys.modules.get(_TENSORFLOW_ADAPTER):
        raise TypeError(f"{purpose} works on Keras and TensorFlow only. Use instrument and report.")


def open_scopes(region: str | None) -> list[AbstractContextManager[object]]:
    """The block of a region, or with None, of a step, for each framework that has been timed."""
    return [adapter.open_scope(region) for adapter in loaded_adapters()]


def loaded_adapters() -> list[ModuleType]:
    return list(filter(None, map(sys.modules.get, (_TENSORFLOW_ADAPTER, _TORCH_ADAPTER))))
