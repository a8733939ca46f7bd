"""The `Framework` of Flax, Equinox and Keras on JAX."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import jax

from layerclock._export.rank_files import Rank
from layerclock._frameworks.jax import (
    diagnosis,
    handlers,
    instrumenting,
    labels,
    private_jax,
)
from layerclock._frameworks.jax.labels import Entered
from layerclock._frameworks.jax.session import JaxSession, sessions
from layerclock._frameworks.jax.single_layer.runner import Runner
from layerclock._frameworks.jax.tracker import thread
from layerclock._frameworks.keras import step_functions, summaries
from layerclock._frameworks.keras.library import libraries
from layerclock._frameworks.protocol import Framework
from layerclock._microbench.runner import LayerRunner
from layerclock._model.profile import Profile
from layerclock._model.records import Mode
from layerclock._runtime.open_scope import OpenScope
from layerclock._runtime.scopes import Scope
from layerclock._runtime.selection import Selection

_LIBRARIES = {"keras": "layerclock._frameworks.jax.keras.private_keras"}


class Jax(Framework):
    sessions = sessions
    open_summaries = staticmethod(summaries.open_folder)

    def instrument(self, model: Any, selection: Selection) -> JaxSession:
        session = instrumenting.new_session(model, selection)
        is_timed = (current := sessions.get(id(session.model()))) and not current.stopped
        with sessions.adding(session) as previous:
            instrumenting.install_hooks(session, model)
            if not is_timed:  # its functions have no labels, or have gone back to the fast path
                jax.clear_caches()
            if previous is not None:
                session.take_over(previous)
            elif libraries.of(model):
                step_functions.renew(model)
        return session

    def report(self, model: Any, mode: Mode | None) -> Profile:
        return _settled(model).report(mode)

    def reset(self, model: Any) -> None:
        _settled(model).clear()

    def remove(self, model: Any) -> None:
        if session := sessions.get(key := id(instrumenting.subject_of(model))):
            session.wait()
            sessions.remove(key)
            if libraries.of(model):
                step_functions.restore(model)

    def find_libraries(self) -> None:
        libraries.refresh("jax", _LIBRARIES)

    def enter(self, scope: Scope) -> AbstractContextManager[object]:
        if private_jax.is_tracing():
            return labels.inside(Entered(scope))
        starting = sessions.starting_with(scope, thread.tracker.last_model)
        return OpenScope(thread.tracker, scope, starting)

    def mark(self, x: Any, name: str) -> Any:
        if thread.labels:
            for session in list(sessions.values()):
                session.complain(
                    f"mark(x, {name!r}) is for TensorFlow, so it has no row. In JAX, use a block: "
                    f"with layerclock.region({name!r})."
                )
        return x

    def rank(self) -> Rank | None:
        count = jax.process_count()
        return Rank(jax.process_index(), count) if count > 1 else Rank.from_environment()

    def build(self) -> str:
        return (
            f"The markers for JAX {jax.__version__} are {str(handlers.obtain(must_keep=True))!r}."
        )

    def diagnose(self) -> Iterator[tuple[str, str]]:
        return diagnosis.lines(self)

    def layer_runner(self, purpose: str) -> LayerRunner:
        return Runner()


def _settled(model: Any) -> JaxSession:
    name = model.name if libraries.of(model) else type(model).__name__
    (session := sessions.session_of(instrumenting.subject_of(model), name)).wait()
    return session


FRAMEWORK = Jax()
