"""`layerclock.Callback`."""

from __future__ import annotations

import os
from collections.abc import Iterable
from functools import partialmethod
from typing import Any

import keras

from layerclock._errors import log
from layerclock._frameworks.dispatch import framework_for
from layerclock._frameworks.keras.epoch_scalars import EpochScalars
from layerclock._frameworks.keras.library import libraries
from layerclock._frameworks.watch import Watch
from layerclock._model.profile import Profile
from layerclock._model.records import MODES, Mode
from layerclock._runtime.selection import Selection, window_or_none


def _for_each_mode(method: Any) -> list[Any]:
    return [partialmethod(method, mode) for mode in MODES]


class Callback(keras.callbacks.Callback):  # type: ignore[misc]
    """Time one `fit`, `evaluate` or `predict`, print the table, and leave the model as it was.

    Args:
        steps: `(start, stop)` times only those batches, counted from 0 across the epochs.
        log_dir: A folder in which to write each epoch's times for TensorBoard.
        every: As for `instrument`.
        depth: As for `instrument`.
        only: As for `instrument`.
        fused: As for `instrument`.
        costs: As for `instrument`.
    """

    def __init__(
        self,
        *,
        steps: tuple[int, int] | None = None,
        log_dir: str | os.PathLike[str] | None = None,
        every: int = 1,
        depth: int | None = None,
        only: str | Iterable[str] | None = None,
        fused: bool | None = None,
        costs: bool = False,
    ) -> None:
        super().__init__()
        self._window = window_or_none(steps)
        self._watch = Watch(Selection.parse(every, depth, only, fused, costs))
        self._scalars = None if log_dir is None else EpochScalars(log_dir)
        self._mode: Mode | None = None  # of the loop that it was passed to
        self._steps_done = dict.fromkeys(MODES, 0)  # the session's count
        self._steps_per_call = 1

    # What tf_keras asks of a callback.
    _supports_tf_logs = True

    def _implements_train_batch_hooks(self) -> bool:
        return self._window is not None

    _implements_test_batch_hooks = _implements_predict_batch_hooks = _implements_train_batch_hooks

    @property
    def profile(self) -> Profile | None:
        """What has been timed so far; None before the first step."""
        return self._watch.profile

    def on_test_begin(self, logs: Any = None) -> None:
        library = libraries.of(self.model)
        if self._mode != "train" or not (library and library.is_validating(self.model)):
            self._begin("test")

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self._scalars:
            self._scalars.write(lambda: self.profile, epoch)

    def _session(self) -> Any:
        return framework_for(self.model).sessions.get(id(self.model))

    def _begin(self, mode: Mode, logs: Any = None) -> None:
        self._watch.forget()
        self._mode = mode
        if self._scalars:
            self._scalars.begin(framework_for(self.model).open_summaries)
        self._watch.start(self.model)  # any refusal comes now, not hours into the run
        self._steps_per_call = libraries.steps_per_execution(self.model)
        self._steps_done = self._session().steps_done
        self._steps_done[mode] = 0
        if self._window is None and mode == "train":
            self._session().begin_fit()
        else:
            self._session().activities.begin_loop(mode)
        if self._window is not None:
            self._watch.pause()

    def _end(self, mode: Mode, logs: Any = None) -> None:
        if mode != self._mode:
            return
        self._mode = None
        if self._watch.running and (session := self._session()):
            session.end_fit()
        if self._window and self._steps_done[mode] <= self._window[0]:
            log.warning(
                "layerclock: nothing was timed: steps=%s starts after the last of %d steps.",
                self._window,
                self._steps_done[mode],
            )
        self._watch.stop()
        if self._scalars and mode != "train":
            self._scalars.write(lambda: self.profile, 0)
        self._watch.show()

    def _begin_batch(self, mode: Mode, batch: int, logs: Any = None) -> None:
        if mode != self._mode or self._window is None:
            return
        (start, stop), done = self._window, self._steps_done[mode]
        is_inside = start < done + self._steps_per_call and done < stop
        if self._watch.running and not is_inside:
            self._watch.keep_profile()
            self._watch.pause()
        elif is_inside and not self._watch.running and (session := self._session()):
            session.start_window(is_fit=mode == "train")
            self._watch.pause(False)

    on_train_begin = partialmethod(_begin, "train")
    on_predict_begin = partialmethod(_begin, "predict")
    on_train_end, on_test_end, on_predict_end = _for_each_mode(_end)
    # With a method for the end of a batch, Keras would wait for the device after every step.
    on_train_batch_begin, on_test_batch_begin, on_predict_batch_begin = _for_each_mode(_begin_batch)
