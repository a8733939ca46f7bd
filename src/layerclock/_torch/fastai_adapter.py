"""`instrument`, `report`, `reset` and `remove` for a fastai learner."""

from __future__ import annotations

from typing import Any

from layerclock._results.profile import Profile
from layerclock._results.recording import not_instrumented
from layerclock._results.selection import Selection
from layerclock._results.sites import Mode
from layerclock._torch import adapter
from layerclock._torch.fastai_callback import ProfileCallback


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
