"""The `Framework` of Keras, `tf_keras` and `tf.Module` on TensorFlow."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

from layerclock._errors import log
from layerclock._frameworks.keras import step_functions
from layerclock._frameworks.keras.library import libraries
from layerclock._frameworks.protocol import Framework
from layerclock._frameworks.tensorflow import (
    anatomy,
    diagnosis,
    instrumenting,
    private_tf,
    summaries,
)
from layerclock._frameworks.tensorflow.hooks import scopes, stages
from layerclock._frameworks.tensorflow.layer_bench import Runner
from layerclock._frameworks.tensorflow.markers.function_calls import SEEDED_OPS_RESTART
from layerclock._frameworks.tensorflow.op import op_cache, op_library, op_recipe
from layerclock._frameworks.tensorflow.session import sessions
from layerclock._microbench.runner import LayerRunner
from layerclock._model.ops import Ops
from layerclock._model.profile import Profile
from layerclock._model.records import Mode
from layerclock._runtime.scopes import Kind, Scope
from layerclock._runtime.selection import Selection
from layerclock._runtime.session import Session

_LIBRARIES = {
    "keras": "layerclock._frameworks.tensorflow.private_keras",
    "tf_keras": "layerclock._frameworks.tensorflow.private_tf_keras",
}


class TensorFlow(Framework):
    sessions = sessions
    mark = staticmethod(stages.mark)
    open_summaries = staticmethod(summaries.open_folder)
    records_gradients = staticmethod(private_tf.tape_is_active)

    def instrument(self, model: Any, selection: Selection) -> Session:
        if anatomy.is_plain_module(model) and not callable(model):
            raise TypeError(
                f"{type(model).__name__} has no __call__ method, so layerclock cannot tell where "
                "its steps begin. Add one that runs the forward pass."
            )
        with sessions.adding(session := instrumenting.new_session(model, selection)) as previous:
            instrumenting.install_hooks(session)
            if previous is None:
                replaced = step_functions.renew(model)
                session.renewed_step_functions = any(map(private_tf.has_been_traced, replaced))
            else:
                session.renewed_step_functions = previous.has_seeded_ops
                session.take_over(previous)
        return session

    def report(self, model: Any, mode: Mode | None) -> Profile:
        return sessions.session_of(model, model.name).report(mode)

    def reset(self, model: Any) -> None:
        sessions.session_of(model, model.name).clear()

    def remove(self, model: Any) -> None:
        if session := sessions.remove(id(model)):
            step_functions.restore(model)
            if session.has_seeded_ops:
                log.warning("layerclock: %s", SEEDED_OPS_RESTART)

    def find_libraries(self) -> None:
        libraries.refresh("tensorflow", _LIBRARIES)

    def enter(self, scope: Scope) -> AbstractContextManager[object]:
        return scopes.Region(scope) if scope.kind is Kind.REGION else scopes.Inside(scope)

    def build(self) -> str:
        path = op_cache.obtain(must_keep=True)
        op_library.load()
        return f"The marker op for {op_cache.describe(op_recipe.facts())} is {str(path)!r}."

    def diagnose(self) -> Iterator[tuple[str, str]]:
        return diagnosis.lines(self)

    def ops(self, *arguments: Any) -> Ops:
        from layerclock._frameworks.tensorflow.op_traces import model_ops  # and XLA's protobufs

        return model_ops.ops(*arguments)

    def layer_runner(self, purpose: str) -> LayerRunner:
        return Runner()


FRAMEWORK = TensorFlow()
