"""Work that is done now and then between steps, where it is in no layer's time."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from time import monotonic

from layerclock import _core
from layerclock._analysis.collector import collector
from layerclock._locks import new_lock, run_if_free


class Chore:
    """It runs at most every `seconds`, and so seldom that it takes at most `share` of the time."""

    def __init__(self, work: Callable[[], None], seconds: float, share: float) -> None:
        self._work, self._seconds, self._share = work, seconds, share
        self._lock = new_lock()
        self.due = 0.0

    def run(self) -> None:
        run_if_free(self._lock, self._run)

    def _run(self) -> None:
        start = monotonic()
        try:
            self._work()
        finally:
            end = monotonic()
            self.due = end + max(self._seconds, (end - start) / self._share)


class Chores:
    def __init__(self, *always: Chore) -> None:
        self._always = self._all = always
        self.due = 0.0

    def add(self, chore: Chore) -> None:
        self._all, self.due = (*self._all, chore), 0.0

    def remove(self, chore: Chore) -> None:
        self._all = tuple(each for each in self._all if each is not chore)

    def run_due(self) -> None:
        self.due = math.inf
        try:
            for chore in self._all:
                if monotonic() >= chore.due:
                    _core.run_as_pause(chore.run)
        finally:
            self.due = min(self.due, *(each.due for each in self._all))

    def _after_fork(self) -> None:
        """A child, such as a data loader's worker, must not save or stop its parent's run."""
        self._all, self.due = self._always, 0.0


chores = Chores(Chore(collector.monitor.read, seconds=0.1, share=0.002))
os.register_at_fork(after_in_child=chores._after_fork)
