"""Steps that layerclock runs itself, on a recording of their own, leaving no trace."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import tensorflow as tf

from layerclock._analysis.collector import collector
from layerclock._errors import LayerclockError
from layerclock._frameworks.keras.library import libraries
from layerclock._frameworks.patching import Function
from layerclock._frameworks.tensorflow import gpus, instrumenting, private_tf
from layerclock._frameworks.tensorflow.anatomy import weights_of
from layerclock._frameworks.tensorflow.hooks.scopes import Inside, first_shape
from layerclock._frameworks.tensorflow.hooks.trackers import eager_tracker
from layerclock._frameworks.tensorflow.restore_state import VariableBackup, restoring_random_state
from layerclock._frameworks.tensorflow.session import sessions
from layerclock._model.profile import Profile
from layerclock._model.records import Execution, Mode
from layerclock._runtime.scopes import Kind, Scope
from layerclock._runtime.selection import Selection


class IsolatedRun:
    """Runs `step(*arguments)` as the steps of `model`. Closing `undo` puts everything back."""

    def __init__(
        self,
        undo: ExitStack,
        model: Any,
        step: Function,
        arguments: Sequence[Any],
        mode: Mode,
        execution: Execution,
    ) -> None:
        self._model, self._arguments, self._mode = model, arguments, mode
        self.session = instrumenting.new_session(model, Selection(fused=False))
        undo.callback(setattr, eager_tracker(), "last_model", eager_tracker().last_model)
        undo.enter_context(sessions.isolating(self.session))
        instrumenting.install_hooks(self.session)
        undo.enter_context(restoring_random_state())
        backup = VariableBackup(undo, self.session.tree.members())
        if execution == "eager":
            self._step = step
            undo.enter_context(backup.including_new_variables())
        else:  # tracing builds what is missing and runs nothing, so it shows what a step changes
            self._step = compiled = tf.function(step, jit_compile=execution == "xla")
            backup.add(compiled.get_concrete_function(*arguments).variables)

    def step(self) -> None:
        root = self.session.model
        batch = Scope(Kind.STEP, root, input_shape=first_shape(self._arguments))
        with Inside(Scope(Kind.RUN, root, self._mode)), Inside(batch):
            self._step(*self._arguments)
        if gpus.any_visible():
            collector.collect_all()  # or the host would queue steps without end

    def reset(self) -> None:
        self.session.clear()

    def profile(self) -> Profile:
        return self.session.report(self._mode)


def require_eager(caller: str) -> None:
    if not private_tf.executing_eagerly():
        raise LayerclockError(f"{caller} runs steps of its own. Call it outside any tf.function.")


def stand_in_loss(outputs: Any) -> Any:
    """Its gradient depends on every output, so no compiler can fold a pass away."""
    values = tf.nest.flatten(outputs, expand_composites=True)
    floats = [each for each in values if tf.is_tensor(each) and each.dtype.is_floating]
    return sum((tf.reduce_mean(tf.square(tf.cast(v, tf.float32))) for v in floats), tf.zeros(()))


def trainable_variables(model: Any) -> list[Any]:
    """TensorFlow's own, which a tape can watch."""
    weights = model.trainable_weights if libraries.of(model) else weights_of(model)
    variables = (each if isinstance(each, tf.Variable) else each.value for each in weights)
    return list({id(each): each for each in variables if each.trainable}.values())
