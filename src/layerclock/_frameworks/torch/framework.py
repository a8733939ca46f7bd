"""The `Framework` of PyTorch."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from layerclock._export.rank_files import Rank
from layerclock._frameworks.keras import step_functions, summaries
from layerclock._frameworks.keras.library import libraries
from layerclock._frameworks.keras.session import KerasSession
from layerclock._frameworks.protocol import Framework
from layerclock._frameworks.torch import (
    anatomy,
    diagnosis,
    instrumenting,
    model_ops,
    node_observer,
    private_torch,
    ranks,
)
from layerclock._frameworks.torch.compiled import installing
from layerclock._frameworks.torch.layer_runner import Runner
from layerclock._frameworks.torch.session import TorchSession, key_of, sessions
from layerclock._frameworks.torch.tracker import thread
from layerclock._microbench.runner import LayerRunner
from layerclock._model.ops import Ops
from layerclock._model.profile import Profile
from layerclock._model.records import Mode
from layerclock._runtime.scopes import Scope
from layerclock._runtime.selection import Selection


class PyTorch(Framework):
    sessions = sessions
    open_summaries = staticmethod(summaries.open_folder)

    def instrument(self, model: Any, selection: Selection) -> TorchSession:
        model = private_torch.uncompiled(model)
        with sessions.adding(session := instrumenting.new_session(model, selection)) as previous:
            if previous and (runs := previous.encrypted):
                session.encrypted = type(runs)(model, selection, runs.plan)
            instrumenting.install_hooks()
            sessions.install(installing.install)
            if isinstance(session, KerasSession) and isinstance(previous, KerasSession):
                session.take_over(previous)
            elif isinstance(session, KerasSession):
                step_functions.renew(model)
        return session

    def report(self, model: Any, mode: Mode | None) -> Profile:
        return _session_of(model).report(mode)

    def reset(self, model: Any) -> None:
        session = _session_of(model)
        for each in filter(None, (session, session.encrypted)):
            each.clear()

    def remove(self, model: Any) -> None:
        if isinstance(sessions.remove(key_of(model)), KerasSession):
            step_functions.restore(private_torch.uncompiled(model))
        if not sessions:
            installing.forget_marked_code()

    def find_libraries(self) -> None:
        libraries.refresh("torch", {"keras": "layerclock._frameworks.torch.keras.private_keras"})

    def records_gradients(self) -> bool:
        """Within another model's step, it is only a part of that."""
        tracker = thread.tracker
        in_step = tracker.untimed or any(at.in_step for at in tracker.positions.values())
        return bool(torch.is_grad_enabled()) and not in_step

    def enter(self, scope: Scope) -> AbstractContextManager[object]:
        if private_torch.compiler_is_watching():
            return nullcontext()
        starting = sessions.starting_with(scope, thread.tracker.last_model)
        return thread.tracker.begin(scope, starting)

    def mark(self, x: Any, name: str) -> Any:
        for replica in () if private_torch.compiler_is_watching() else thread.tracker.positions:
            replica.session.complain(
                f"mark(x, {name!r}) is for TensorFlow, so it has no row. In PyTorch, use a block: "
                f"with layerclock.region({name!r})."
            )
        return x

    def rank(self) -> Rank | None:
        return ranks.own_rank()

    def build(self) -> str:
        path = node_observer.load(must_keep=True)
        return f"The node observer for PyTorch {torch.__version__} is {str(path)!r}."

    def diagnose(self) -> Iterator[tuple[str, str]]:
        return diagnosis.lines(self)

    def ops(self, *arguments: Any) -> Ops:
        return model_ops.ops(*arguments)

    def layer_runner(self, purpose: str) -> LayerRunner:
        return Runner()


def _session_of(model: Any) -> TorchSession:
    model = private_torch.uncompiled(model)
    return sessions.session_of(model, anatomy.name_of(model))


FRAMEWORK = PyTorch()
