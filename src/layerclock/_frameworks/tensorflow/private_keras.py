"""The private names of Keras 3 that only its TensorFlow backend has."""

from __future__ import annotations

import functools
import weakref
from contextlib import ExitStack
from typing import Any

from layerclock._frameworks.keras.private_keras import Keras3
from layerclock._frameworks.patching import Function, patch, wrap


class _OnTensorFlow(Keras3):
    def hook_single_steps(self, undo: ExitStack, hook: Function) -> None:
        def make_step(original: Function, model: Any, step: Function) -> Function:
            return wrap(original(model, step), functools.partial(hook, weakref.ref(model)))

        patch(undo, self.trainer, "_autoconvert_optionals", make_step)

    def state_of(self, holder: Any) -> list[Any]:
        """As `tf.Variable`s, which is how a traced function captures them."""
        return [each._value for each in super().state_of(holder)]


LIBRARY = _OnTensorFlow()
