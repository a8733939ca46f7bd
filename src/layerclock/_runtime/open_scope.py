"""Enter and leave scopes as the program runs them, for a framework that traces nothing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from layerclock import _core
from layerclock._model.records import Mode
from layerclock._runtime import positions
from layerclock._runtime.registry import guarded
from layerclock._runtime.sampling import Sample
from layerclock._runtime.scopes import Kind, Scope
from layerclock._runtime.session import Session
from layerclock._runtime.tracker import ThreadTracker


class OpenScope:
    """A `with` block, or `open` and `close`.

    Closing it also closes the scopes inside it, as callbacks may miss their end.
    """

    def __init__(
        self,
        tracker: ThreadTracker,
        scope: Scope,
        starting: Sequence[Session] = (),
        mode: Mode | None = None,
        trainer_steps: int | None = None,
    ) -> None:
        """The models of `starting` may begin a step here, or join a region.

        `trainer_steps` is the number of steps in a call of a trainer's step function.
        """
        self._trainer_steps = trainer_steps
        self._tracker, self.scope, self._starting, self._mode = tracker, scope, starting, mode
        self._sample: Sample | None = None

    def open(self) -> OpenScope:
        self._outer, self._untimed = self._tracker.positions, self._tracker.untimed
        try:
            self._tracker.open_scopes.append(self)
            self._enter(self._starting, self._mode)
        except BaseException:  # Ctrl-C must not leave the thread inside
            self.close(failed=True)
            raise
        return self

    __enter__ = open

    @guarded
    def _enter(self, starting: Sequence[Session], mode: Mode | None) -> None:
        tracker, scope = self._tracker, self.scope
        if starting and scope.kind not in (Kind.REGION, Kind.PHASE):
            self._sample = Sample(
                tracker, scope, starting, scope.kind, scope.mode or mode, self._trainer_steps
            )
        tracker.untimed += scope.untimed
        timed = (each for each in starting if each not in tracker.untimed)
        tracker.move_to(positions.enter(self._outer, scope, timed), scope)
        if not starting:
            tracker.remember_layer(self._outer, scope)

    def close(self, failed: bool = False) -> None:
        tracker = self._tracker
        if self in tracker.open_scopes:
            tracker.untimed = self._untimed
            tracker.move_to(self._outer, None, failed)
            del tracker.open_scopes[tracker.open_scopes.index(self) :]
            if self._sample:
                self._sample.end(failed)
            tracker.collect_if_between_steps()

    @_core.repeat_if_interrupted
    def __exit__(self, kind: type[BaseException] | None, *_: Any) -> None:
        self.close(failed=kind is not None)
