"""The private names of Keras 3 that only its JAX backend needs."""

from __future__ import annotations

from contextlib import ExitStack

from keras.src.utils import python_utils

from layerclock._frameworks.keras.private_keras import Keras3
from layerclock._frameworks.patching import Function, patch


class _OnJax(Keras3):
    def hook_reading_logs(self, undo: ExitStack, hook: Function) -> None:
        """`hook(original, logs)` turns the results of a step into Python's numbers."""
        patch(undo, python_utils, "pythonify_logs", hook)


LIBRARY = _OnJax()
