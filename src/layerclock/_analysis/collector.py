"""Empty the process's one recorder into the journals of all models."""

from __future__ import annotations

import itertools
import threading
import time
import weakref
from typing import TYPE_CHECKING

from layerclock import _core

if TYPE_CHECKING:
    from layerclock._analysis.journal import Journal

_POLL_SECONDS = 0.001


class Collector:
    # Reading in large batches is cheap, and most records and CUDA events stay free for a long step.
    read_every = _core.MAX_EVENTS // 4
    # A stream that reaches no marker for so long is stuck, as in a collective that a rank has left.
    stuck_seconds: float = 10

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.position = 0  # of the first record that has not been collected
        self.stream_names: dict[int, str] = {}  # the device of each stream that records name
        self._journals: weakref.WeakSet[Journal] = weakref.WeakSet()
        self._channels, self._thread_ids = itertools.count(1), itertools.count()
        self._stuck_at: int | None = None  # the position at which a wait was last given up

    def subscribe(self, journal: Journal) -> None:
        with self.lock:
            self.collect()  # so that it is not charged with records lost before its time
            journal.channel = next(self._channels)
            self._journals.add(journal)

    def new_thread_id(self) -> int:
        return next(self._thread_ids) % _core.MAX_THREAD_ID + 1

    def collect(self) -> None:
        """Move what the recorder holds into the journals, as far as the GPUs have got."""
        with self.lock:
            records, self.position, lost = _core.harvest(self.position)
            unserved = list(self._journals)
            try:
                while unserved:
                    stale = max(unserved[-1].start - (self.position - len(records)), 0)
                    unserved[-1].take(records[stale:], 0 if stale else lost)
                    unserved.pop()
            finally:
                for journal in unserved:  # after Ctrl-C. No step may be read across the gap.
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

    def is_due(self) -> bool:
        return _core.position() - self.position >= self.read_every

    def collect_if_due(self) -> None:
        """Call it between steps, so that the recorder does not fill up. It waits for no report."""
        if self.is_due() and self.lock.acquire(blocking=False):
            try:
                self.collect()
            finally:
                self.lock.release()


collector = Collector()
