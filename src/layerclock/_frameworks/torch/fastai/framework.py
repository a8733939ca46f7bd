"""The `Framework` of a fastai learner, whose model PyTorch's times."""

from __future__ import annotations

from typing import Any

from layerclock._frameworks.protocol import Framework
from layerclock._frameworks.torch.fastai.callback import ProfileCallback
from layerclock._frameworks.torch.framework import FRAMEWORK as PYTORCH
from layerclock._model.profile import Profile
from layerclock._model.records import Mode
from layerclock._runtime.registry import not_instrumented
from layerclock._runtime.selection import Selection
from layerclock._runtime.session import Session


class Fastai(Framework):
    sessions = PYTORCH.sessions
    rank = PYTORCH.rank

    def instrument(self, learner: Any, selection: Selection) -> Session:
        session = PYTORCH.instrument(learner.model, selection)
        callback = self.attach(learner)
        callback._selection, callback._model = selection, learner.model
        callback.clear_stats()
        return session

    def report(self, learner: Any, mode: Mode | None) -> Profile:
        return PYTORCH.report(learner.model, mode)

    def reset(self, learner: Any) -> None:
        if (callback := _callback_of(learner)) is None:
            raise not_instrumented(type(learner).__name__)
        callback.clear_stats()

    def remove(self, learner: Any) -> None:
        if callback := _callback_of(learner):
            callback._stop()
            learner.remove_cbs([callback._early, callback])
        PYTORCH.remove(learner.model)

    def attach(self, learner: Any) -> ProfileCallback:
        if (callback := _callback_of(learner)) is None:
            learner.add_cb(callback := ProfileCallback())
        return callback


def _callback_of(learner: Any) -> ProfileCallback | None:
    return next((each for each in learner.cbs if isinstance(each, ProfileCallback)), None)


FRAMEWORK = Fastai()
