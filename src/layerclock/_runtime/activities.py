"""Record what a model's program does outside its timed steps, so that the run adds up."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import get_args

from layerclock._model.activity import ACTIVITIES, IDLE, NUMBERS, SKIPPED, Activity, InFitAs, Task
from layerclock._model.records import Mode

# Whatever a callback does is its time.
_WITH_TASK = {
    task: [NUMBERS[x if x.task == "callbacks" else x._replace(task=task)] for x in ACTIVITIES]
    for task in get_args(Task)
}


class Activities(threading.local):
    """Each `begin` method returns the activity that it ends, which can later be resumed."""

    _current = IDLE

    def __init__(self, record: Callable[[int], None]) -> None:
        """`record` writes a tag for each of the model's replicas."""
        self._record = record

    @property
    def loop(self) -> Mode | None:
        return ACTIVITIES[self._current].loop

    def begin_loop(self, mode: Mode) -> int:
        outer = ACTIVITIES[self._current]
        in_fit_as: InFitAs | None = outer.in_fit_as
        if outer.loop == "train" and mode != "train":
            in_fit_as = "callbacks" if outer.task == "callbacks" else "validation"
        return self.resume(NUMBERS[Activity(mode, in_fit_as, "between")])

    def begin(self, task: Task, untimed_steps: int = 0) -> int:
        outer = self._current
        self._current = inner = _WITH_TASK[task][outer]
        self._record(inner + SKIPPED * untimed_steps)
        return outer

    def resume(self, activity: int) -> int:
        outer, self._current = self._current, activity
        self._record(activity)
        return outer

    def end_untimed(self) -> None:
        if ACTIVITIES[self._current].task not in ("between", "callbacks"):
            self.begin("between")
