"""Empty the process's one recorder into the journals of all models."""

from __future__ import annotations

import _thread
import itertools
import os
import threading
import time
import weakref
from collections.abc import Callable
from queue import SimpleQueue
from typing import TYPE_CHECKING

from layerclock import _core
from layerclock._analysis.machine import Monitor
from layerclock._analysis.pauses import Pauses
from layerclock._locks import new_lock, run_if_free

if TYPE_CHECKING:
    from layerclock._analysis.journal import Journal

_POLL_SECONDS = 0.001


class Collector:
    # Reading in large batches is cheap, and most records and CUDA events stay free for a long step.
    read_every = _core.MAX_EVENTS // 4
    # A stream that reaches no marker for so long is stuck, as in a collective that a rank has left.
    stuck_seconds: float = 10

    def __init__(self) -> None:
        self.lock = new_lock()
        self.position = 0  # of the first record that has not been collected
        self.stream_names: dict[int, str] = {}  # the device of each stream that records name
        self.urgent_at = 2 * self.read_every  # the position from which even a step is interrupted
        self.pauses, self.monitor = Pauses(), Monitor()
        self._has_gpus = True  # a forked child has not: CUDA does not survive a fork
        self._journals: weakref.WeakSet[Journal] = weakref.WeakSet()
        self._channels, self._thread_ids = itertools.count(1), itertools.count()
        self._stuck_at: int | None = None  # the position at which a wait was last given up

    def subscribe(self, journal: Journal) -> None:
        with self.lock:
            self._collect()  # so that it is not charged with records lost before its time
            journal.channel = next(self._channels)
            self._journals.add(journal)

    def new_thread_id(self) -> int:
        return next(self._thread_ids) % _core.MAX_THREAD_ID + 1

    def collect(self) -> None:
        """Move what the recorder holds into the journals, as far as the GPUs have got."""
        if self.position < _core.position():
            _out_of_reach_of_signals(self._collect)

    def _collect(self) -> None:
        with self.lock:
            read = _core.harvest if self._has_gpus else _core.read
            records, self.position, lost = read(self.position)
            self.pauses.add(_core.take_pauses())
            self.put_off()
            unserved = list(self._journals)
            try:
                while unserved:
                    stale = max(unserved[-1].start - (self.position - len(records)), 0)
                    unserved[-1].take(records[stale:], 0 if stale else lost)
                    unserved.pop()
            finally:
                for journal in unserved:  # after a fault. No step may be read across the gap.
                    journal.cutter.lose(len(records))

    def collect_all(self) -> bool:
        """Wait for the markers written so far, and return True if a GPU is stuck before one.

        Polling leaves Ctrl-C and other threads working.
        """
        end, reached, deadline = _core.position(), None, 0.0
        self.collect()
        while self.position < end:
            if self.position != reached:
                reached, deadline = self.position, time.monotonic() + self.stuck_seconds
            if reached == self._stuck_at or time.monotonic() > deadline:
                self._stuck_at = reached
                return True
            time.sleep(_POLL_SECONDS)
            self.collect()
        return False

    @property
    def _batch(self) -> int:
        """Records that hold no CUDA event can wait longer."""
        return self.read_every * (1 if self.stream_names else 2)

    def is_due(self) -> bool:
        return _core.position() - self.position >= self._batch

    def collect_if_due(self) -> None:
        """Call it between steps, so that the recorder does not fill up. It waits for no report."""
        if self.is_due():
            _core.run_as_pause(lambda: _out_of_reach_of_signals(self._collect_unless_busy))

    def put_off(self) -> None:
        self.urgent_at = _core.position() + 2 * self._batch

    def release_events(self) -> None:
        if self._has_gpus:
            _core.release_events()

    def _collect_unless_busy(self) -> None:
        run_if_free(self.lock, self._collect)

    def _after_fork(self) -> None:
        """The child will never see the end of a record that a thread or a GPU was still to give."""
        self._has_gpus = not self.stream_names
        head = _core.position()
        if not self._has_gpus or _core.read(self.position)[1] < head:
            skipped, self.position = head - self.position, head
            for journal in self._journals if skipped else ():
                journal.cutter.lose(skipped)


def _out_of_reach_of_signals(work: Callable[[], None]) -> None:
    """Ctrl-C strikes only the main thread. There it could leave a step half added to the totals."""
    if threading.current_thread() is not threading.main_thread():
        return work()
    outcome: SimpleQueue[BaseException | None] = SimpleQueue()

    def run() -> None:
        try:
            work()
            outcome.put(None)
        except BaseException as error:
            outcome.put(error)

    try:
        _thread.start_new_thread(run, ())  # `Thread.start` is itself not safe from Ctrl-C
    except RuntimeError:  # the interpreter is shutting down
        run()
    if error := outcome.get():
        raise error
    return None


collector = Collector()
# A child gets the journals as they are between two collections.
os.register_at_fork(
    before=collector.lock.acquire,
    after_in_parent=collector.lock.release,
    after_in_child=collector._after_fork,
)
