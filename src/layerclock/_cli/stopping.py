"""End a script early and still report: on SIGTERM, or after a number of steps."""

from __future__ import annotations

import _thread
import math
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from layerclock._errors import LayerclockError
from layerclock._runtime.chores import Chore, chores
from layerclock._runtime.session import Session


@contextmanager
def exiting_on_sigterm() -> Iterator[None]:
    """Later signals are ignored, as `timeout` sends two and the report is still to be saved."""

    def exit_now(number: int, _: Any) -> None:
        signal.signal(number, _ignore)
        raise SystemExit(128 + number)

    def restore() -> None:
        if signal.getsignal(signal.SIGTERM) is exit_now:
            signal.signal(signal.SIGTERM, previous)

    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, exit_now)
    os.register_at_fork(after_in_child=restore)
    try:
        yield
    finally:
        restore()


def _ignore(*_: Any) -> None:
    """Unlike `SIG_IGN`, this is not passed on to the programs that the script starts."""


class StepLimit:
    """Ends the script once a model has run `steps` steps after its first.

    Counting takes a report, so it waits out as many moments between steps as are sure to come.
    """

    def __init__(self, steps: int, sessions: Callable[[], list[Session]]) -> None:
        self._steps, self._sessions = steps, sessions
        self._moments = self._next_count = 0
        self._chore = Chore(self._count, seconds=0, share=math.inf)
        chores.add(self._chore)

    def cancel(self) -> None:
        chores.remove(self._chore)

    def _count(self) -> None:
        self._moments += 1
        if self._moments < self._next_count:
            return
        done = max(map(_steps_of, self._sessions()), default=0)
        if done < self._steps:
            steps_per_moment = max((done + 1) / self._moments, 1)
            self._next_count = self._moments + int((self._steps - done) / steps_per_moment)
            return
        self.cancel()
        if threading.current_thread() is threading.main_thread():
            raise SystemExit(0)
        _thread.interrupt_main()


def _steps_of(session: Session) -> int:
    try:
        run = session.report(None, in_passing=True)._run
    except LayerclockError:
        return 0
    return run.steps - 1 if run else 0
