"""Follow a fastai learner through its events."""

from __future__ import annotations

import math
from collections.abc import Iterable
from contextlib import ExitStack
from time import perf_counter
from typing import Any

import torch
from fastai.callback.core import Callback
from fastai.optimizer import Optimizer

from layerclock._analysis.lifecycle_recorder import LifecycleRecorder
from layerclock._errors import LayerclockError, log
from layerclock._frameworks.torch import layer_updates, optimizers
from layerclock._frameworks.torch.framework import FRAMEWORK as PYTORCH
from layerclock._frameworks.torch.session import TorchSession, key_of, sessions
from layerclock._frameworks.torch.tracker import thread
from layerclock._model.activity import IDLE
from layerclock._model.lifecycle import FASTAI_SPANS, Stats
from layerclock._model.profile import Profile
from layerclock._model.records import Mode, Phase
from layerclock._runtime.open_scope import OpenScope
from layerclock._runtime.scopes import Kind, Scope
from layerclock._runtime.selection import Selection

_LOOPS = ("train", "validate", "epoch", "fit")


class _Unsaved(Callback):  # type: ignore[misc]
    remove_on_fetch = True

    def __setattr__(self, name: str, value: Any) -> None:
        """fastai would warn that `reset` shadows a recurrent model's method."""
        object.__setattr__(self, name, value)

    def __reduce_ex__(self, _: Any) -> Any:
        """An exported learner gets a callback that does nothing, and so needs no layerclock."""
        return Callback, ()


class ProfileCallback(_Unsaved):
    """Times the parts of each `fit`, and the model's layers. It is `learner.my_profile`.

    Args:
        reset: Clear the statistics as each fit starts.
        every: As for `layerclock.instrument`.
        depth: As for `layerclock.instrument`.
        only: As for `layerclock.instrument`.
        fused: As for `layerclock.instrument`.
        costs: As for `layerclock.instrument`.
    """

    # A span begins after all other callbacks, as they may cancel it. `_Early` ends it before them.
    order, name = math.inf, "my_profile"

    def __init__(
        self,
        reset: bool = False,
        *,
        every: int = 1,
        depth: int | None = None,
        only: str | Iterable[str] | None = None,
        fused: bool | None = None,
        costs: bool = False,
    ) -> None:
        self.reset = reset
        self._selection = Selection.parse(every, depth, only, fused, costs)
        self._spans = LifecycleRecorder(spans=FASTAI_SPANS)
        self._early = _Early(self)
        self._model: Any = None
        self._run: OpenScope | None = None  # of the batch under way
        self._phase: OpenScope | None = None
        self._marking = ExitStack()  # puts the optimizer's own callbacks back
        self._begun: dict[str, float] = {}  # the spans that count only if training follows
        self._fitting = False
        self._loop = ""  # "train" or "valid", within a fit
        self._batch_ended: float | None = None
        self._in_loop = IDLE  # the activity that the callbacks after a batch interrupt

    @property
    def profile(self) -> Profile:
        """The table of layers and phases, as from `layerclock.report`."""
        if self._model is None:
            raise LayerclockError("No step has been timed. Fit the learner first.")
        return PYTORCH.report(self._model, None)

    def print_stats(self, name: str | None = None) -> None:
        """Print a line for one span, or for all."""
        self._spans.snapshot().print_stats(name)

    def get_stats(self, name: str | None = None) -> Stats | list[Stats]:
        """`(name, level, seconds of each call)` for one span, or a list of that for all."""
        return self._spans.snapshot().get_stats(name)

    def clear_stats(self, name: str | None = None) -> None:
        """Forget one span, or all of them and the layers' times too."""
        self._spans.clear(name)
        if name is None and (session := self._session()):
            session.clear()

    def before_fit(self) -> None:
        """`validate` and `predict` send this event too. Only `before_train` shows a real fit."""
        self._stop()
        self._spans.abandon()
        self._leave_fit()
        self._fitting, self._begun = False, {"fit": perf_counter()}

    def before_epoch(self) -> None:
        self._begun["epoch"] = perf_counter()

    def before_train(self) -> None:
        if not self._fitting:
            self._begin_fit()
        for name in ("fit", "epoch"):
            if name in self._begun:
                self._spans.begin(name, self._begun.pop(name))
        self._begin_loop("train")

    def before_validate(self) -> None:
        if self._fitting:
            self._begin_loop("valid")

    def before_batch(self) -> None:
        self._begin("batch", "other")
        self._begin("pred", "other")

    def after_pred(self) -> None:
        if len(self.learn.yb):
            self._begin("loss", "loss")

    def before_backward(self) -> None:
        self._begin("backward", "other")

    def before_step(self) -> None:
        self._begin("step", "optimizer")
        if self._phase and type(optimizer := self.learn.opt) is Optimizer:
            self._mark_updates(optimizer)

    def after_step(self) -> None:
        optimizers.note_state(self.learn.opt)
        self._begin("zero_grad", "optimizer")  # which has no event of its own

    def after_batch(self) -> None:
        if self._loop and self._batch_ended is not None and (session := self._session()):
            session.journal.batches.add((self._mode, perf_counter() - self._batch_ended, None))
            session.activities.resume(self._in_loop)
        self._begin_step()

    def after_epoch(self) -> None:
        self._spans.end("epoch")

    def after_fit(self) -> None:
        self._stop()
        self._spans.end("fit")
        self._leave_fit()
        self._fitting = False
        self.learn.remove_cb(self._early)

    @property
    def _mode(self) -> Mode:
        return "train" if self._loop == "train" else "test"

    def _session(self) -> TorchSession | None:
        return sessions.get(key_of(self._model))

    def _begin_fit(self) -> None:
        self._fitting, self._model = True, self.learn.model
        if isinstance(self._model, torch.nn.parallel.DistributedDataParallel):
            self._model = self._model.module  # the wrapper lasts for one fit only
        if self._early not in self.learn.cbs:
            self.learn.add_cb(self._early)
        try:
            if self._session() is None:
                PYTORCH.instrument(self._model, self._selection)
            sessions[key_of(self._model)].journal.lifecycle = self._spans
        except LayerclockError as error:
            log.warning("layerclock: the layers are not timed. %s", error)
        if self.reset:
            self.clear_stats()

    def _begin_loop(self, loop: str) -> None:
        self._spans.begin(loop)
        self._loop = loop
        if session := self._session():
            session.activities.resume(IDLE)
            session.activities.begin_loop("train")
            if loop == "valid":
                session.activities.begin_loop("test")
        self._begin_step()

    def _begin_step(self) -> None:
        """A step starts with the wait for its batch."""
        self._end_step(failed=True)
        if self._loop and (session := self._session()):
            run = Scope(Kind.RUN, session.model, self._mode)
            self._run = thread.tracker.begin(run, [session]).open()
            OpenScope(thread.tracker, Scope(Kind.STEP, session.model)).open()
            self._move("data")

    def _end_step(self, failed: bool) -> None:
        self._marking.close()
        run, self._run, self._phase, self._batch_ended = self._run, None, None, None
        if run is not None:
            run.close(failed)

    def _stop(self) -> None:
        self._end_step(failed=True)
        if self._loop and (session := self._session()):
            session.activities.resume(IDLE)
            session.activities.begin_loop("train")
            session.activities.begin("callbacks")  # nothing else runs between two loops of a fit
        self._loop = ""

    def _leave_fit(self) -> None:
        if (session := self._session()) and session.activities.loop:
            session.activities.resume(IDLE)

    def _begin(self, part: str, phase: Phase) -> None:
        if self._loop:
            self._move(phase)
            self._spans.begin(f"{self._loop}_{part}")

    def _end(self, part: str) -> None:
        if self._loop:
            self._spans.end(f"{self._loop}_{part}")
            self._move("other")

    def _mark_updates(self, optimizer: Any) -> None:
        """It runs its callbacks on one weight after the other."""
        markers = layer_updates.Markers([x for group in optimizer.param_lists for x in group])
        self._marking.callback(setattr, optimizer, "cbs", optimizer.cbs)
        optimizer.cbs = [markers.before, *optimizer.cbs]

    def _move(self, phase: Phase) -> None:
        self._marking.close()
        if self._phase is not None:
            self._phase.close()
        is_open = self._run in thread.tracker.open_scopes and phase != "other"
        scope = Scope(Kind.PHASE, phase=phase)
        self._phase = OpenScope(thread.tracker, scope).open() if is_open else None


class _Early(_Unsaved):
    """The half of `ProfileCallback` that runs before all other callbacks."""

    order, name = -math.inf, "my_profile_early"

    def __init__(self, late: ProfileCallback) -> None:
        self._late = late

    def __call__(self, event: str) -> None:
        late, (when, _, part) = self._late, event.partition("_")
        if late.learn is None:  # it was removed from a fit that an exception ended
            return
        if event == "before_batch":
            late._move("other")
        elif event == "after_batch":
            late._end("batch")
            late._end_step(failed=False)
            late._batch_ended = perf_counter()
            if late._loop and (session := late._session()):
                late._in_loop = session.activities.begin("callbacks")
        elif when == "after" and part in ("pred", "loss", "backward", "step"):
            late._end(part)
        elif when == "after" and part.removeprefix("cancel_") in _LOOPS:
            if late._loop:
                late._spans.end(late._loop)
            late._stop()
