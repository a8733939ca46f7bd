"""`instrument`, `report`, `reset` and `remove` for a fastai learner."""

from __future__ import annotations

from typing import Any

from layerclock._frameworks.torch import adapter
from layerclock._frameworks.torch.fastai.callback import ProfileCallback
from layerclock._model.profile import Profile
from layerclock._model.records import Mode
from layerclock._runtime.selection import Selection
from layerclock._runtime.session import not_instrumented


def instrument(learner: Any, selection: Selection) -> None:
    adapter.instrument(learner.model, selection)
    callback = attach(learner)
    callback._selection, callback._model = selection, learner.model
    callback.clear_stats()


def report(learner: Any, mode: Mode | None) -> Profile:
    return adapter.report(learner.model, mode)


def reset(learner: Any) -> None:
    if (callback := _callback_of(learner)) is None:
        raise not_instrumented(type(learner).__name__)
    callback.clear_stats()


def remove(learner: Any) -> None:
    if callback := _callback_of(learner):
        callback._stop()
        learner.remove_cbs([callback._early, callback])
    adapter.remove(learner.model)


def attach(learner: Any) -> ProfileCallback:
    if (callback := _callback_of(learner)) is None:
        learner.add_cb(callback := ProfileCallback())
    return callback


def _callback_of(learner: Any) -> ProfileCallback | None:
    return next((each for each in learner.cbs if isinstance(each, ProfileCallback)), None)
