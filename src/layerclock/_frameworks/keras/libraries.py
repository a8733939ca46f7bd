"""Find the Keras library that a layer belongs to, importing none that the user has not."""

from __future__ import annotations

import importlib
import sys
from typing import Any

import tensorflow as tf

from layerclock._errors import unsupported_versions
from layerclock._frameworks.keras.library import KerasLibrary
from layerclock._frameworks.versions import keras_complaint

_MODULES = {"keras": "keras.private_keras", "tf_keras": "tensorflow.private_tf_keras"}

known: list[KerasLibrary] = []


def refresh() -> None:
    """Take in the libraries that have been imported by now, if they can be timed."""
    for name, module in _MODULES.items():
        loaded = sys.modules.get(name)
        is_new = hasattr(loaded, "Model") and all(each.module is not loaded for each in known)
        if is_new and keras_complaint(loaded) is None:
            try:
                known.append(importlib.import_module(f"layerclock._frameworks.{module}").LIBRARY)
            except (ImportError, AttributeError) as error:
                raise unsupported_versions("TensorFlow and Keras", error) from error


def of(layer: Any) -> KerasLibrary | None:
    for library in known:
        if isinstance(layer, library.node_type):
            return library
    return None


def is_plain_module(layer: Any) -> bool:
    """A layer of `tf_keras` is a `tf.Module` too."""
    return isinstance(layer, tf.Module) and of(layer) is None


def steps_per_execution(model: Any) -> int:
    return library.steps_per_execution(model) if (library := of(model)) else 1
