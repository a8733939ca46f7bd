"""Find the Keras library that a layer belongs to, importing none that the user has not."""

from __future__ import annotations

import importlib
import sys
from typing import Any

import tensorflow as tf

from layerclock._errors import unsupported_versions
from layerclock._support import keras_complaint
from layerclock._tensorflow.flavour import Flavour

_MODULES = {"keras": "private_keras", "tf_keras": "private_tf_keras"}

known: list[Flavour] = []


def refresh() -> None:
    """Take in the libraries that have been imported by now, if they can be timed."""
    for name, module in _MODULES.items():
        library = sys.modules.get(name)
        is_new = hasattr(library, "Model") and all(each.library is not library for each in known)
        if is_new and keras_complaint(library) is None:
            try:
                known.append(importlib.import_module(f"{__package__}.{module}").FLAVOUR)
            except (ImportError, AttributeError) as error:
                raise unsupported_versions("TensorFlow and Keras", error) from error


def of(layer: Any) -> Flavour | None:
    for flavour in known:
        if isinstance(layer, flavour.node_type):
            return flavour
    return None


def is_plain_module(layer: Any) -> bool:
    """A layer of `tf_keras` is a `tf.Module` too."""
    return isinstance(layer, tf.Module) and of(layer) is None


def steps_per_execution(model: Any) -> int:
    return flavour.steps_per_execution(model) if (flavour := of(model)) else 1
