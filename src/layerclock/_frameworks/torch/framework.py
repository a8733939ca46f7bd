"""The `Framework` of PyTorch."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from layerclock._errors import LayerclockError
from layerclock._frameworks.concrete import hooks as concrete_hooks
from layerclock._frameworks.protocol import Framework
from layerclock._frameworks.torch import anatomy, backward, gpus, hooks, optimizers, private_torch
from layerclock._frameworks.torch.session import COMPILED, TorchSession, sessions
from layerclock._frameworks.torch.tracker import thread
from layerclock._model.profile import Profile
from layerclock._model.records import Mode
from layerclock._runtime.scopes import Kind, Scope
from layerclock._runtime.selection import Selection

_REMEDIES = {
    "torch.compile": COMPILED,
    "TorchScript": "Time the module as it was before torch.jit.",
    "DataParallel": "Time its .module on one GPU, or use DistributedDataParallel.",
}


class PyTorch(Framework):
    sessions = sessions

    def instrument(self, model: Any, selection: Selection) -> TorchSession:
        if cause := anatomy.whole_because(model):
            raise LayerclockError(f"This model runs under {cause}. {_REMEDIES[cause]}")
        gpus.home_of(model)
        session = TorchSession(model, selection)
        session.check_patterns()
        with sessions.adding(session) as previous:
            if previous and (runs := previous.encrypted):
                session.encrypted = type(runs)(model, selection, runs.plan)
            for each in (hooks, backward, optimizers, concrete_hooks):
                sessions.install(each.install)
        return session

    def report(self, model: Any, mode: Mode | None) -> Profile:
        return _session_of(model).report(mode)

    def reset(self, model: Any) -> None:
        session = _session_of(model)
        for each in filter(None, (session, session.encrypted)):
            each.clear()

    def remove(self, model: Any) -> None:
        sessions.remove(id(_unwrapped(model)))

    def enter(self, scope: Scope) -> AbstractContextManager[object]:
        if private_torch.compiler_is_watching():
            return nullcontext()
        starting = list(sessions.values())
        if scope.kind is Kind.REGION and (last := sessions.last_called(thread.tracker.last_model)):
            scope.subject, starting = last.model, [last]
        return thread.tracker.begin(scope, starting)

    def mark(self, x: Any, name: str) -> Any:
        for replica in () if private_torch.compiler_is_watching() else thread.tracker.positions:
            replica.session.complain(
                f"mark(x, {name!r}) is for TensorFlow, so it has no row. In PyTorch, use a block: "
                f"with layerclock.region({name!r})."
            )
        return x


def _session_of(model: Any) -> TorchSession:
    return sessions.session_of(_unwrapped(model), anatomy.name_of(model))


def _unwrapped(model: Any) -> Any:
    inner = private_torch.wrapped_by_compile(model)
    return model if inner is None else inner


FRAMEWORK = PyTorch()
