"""Put back TensorFlow's own variables and random streams, along with those of Keras."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any

import tensorflow as tf

from layerclock._frameworks.keras import restore_state
from layerclock._frameworks.patching import Function
from layerclock._frameworks.tensorflow import private_tf


def restoring_random_state() -> AbstractContextManager[None]:
    return restore_state.restoring_random_state(private_tf.op_seeds())


class VariableBackup(restore_state.VariableBackup):
    def add(self, captured: Iterable[Any]) -> None:
        super().add([*captured, *self.variables_of(private_tf.global_generator())])

    def including_new_variables(self) -> Any:
        """For eager steps, where a variable is made and changed with no moment in between."""

        def create(next_creator: Function, **options: Any) -> Any:
            self.keep(variable := next_creator(**options))
            return variable

        return tf.variable_creator_scope(create)

    def variables_of(self, holder: Any) -> list[Any]:
        if isinstance(holder, tf.random.Generator):
            return [holder.state]
        return [holder] if isinstance(holder, tf.Variable) else super().variables_of(holder)

    def copy_of(self, variable: Any) -> Any:
        return variable.read_value()
