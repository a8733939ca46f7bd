"""Find the Keras library that a layer belongs to, importing none that the user has not."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Mapping
from typing import Any

from layerclock._frameworks.keras.library import KerasLibrary
from layerclock._frameworks.versions import keras_complaint

known: list[KerasLibrary] = []


def refresh(modules: Mapping[str, str]) -> None:
    """Take in those that have been imported by now, if they can be timed.

    `modules` names, for each library that a backend supports, the module that has its `LIBRARY`.
    """
    for name, module in modules.items():
        loaded = sys.modules.get(name)
        is_new = hasattr(loaded, "Model") and all(each.module is not loaded for each in known)
        if is_new and keras_complaint(loaded) is None:
            known.append(importlib.import_module(module).LIBRARY)


def of(layer: Any) -> KerasLibrary | None:
    for library in known:
        if isinstance(layer, library.node_type):
            return library
    return None


def steps_per_execution(model: Any) -> int:
    return library.steps_per_execution(model) if (library := of(model)) else 1
