"""One model's, or one replica's, share of the process's recorder."""

from __future__ import annotations

import copy
import itertools
import threading
import time
import weakref

from layerclock import _core
from layerclock._analysis.batches import Batches
from layerclock._analysis.history import History
from layerclock._analysis.steps import Records, StepCutter, select
from layerclock._analysis.totals import StepPatterns
from layerclock._model.lifecycle import LifecycleRecorder
from layerclock._model.records import Payer, Signal

# Reading in large batches is cheap, and most records and CUDA events stay free for a long step.
_READ_EVERY = _core.MAX_EVENTS // 4
_POLL_SECONDS = 0.001
# A stream that reaches no marker for this long is stuck, as in a collective that a rank has left.
STUCK_SECONDS = 10

_lock = threading.RLock()
_journals: weakref.WeakSet[Journal] = weakref.WeakSet()
_channels = itertools.count(1)
_thread_ids = itertools.count()
_position = 0
_stuck_at: int | None = None  # the position at which a wait was last given up


class Journal:
    """Hands out the numbers that markers carry, and keeps what their records add up to."""

    def __init__(self) -> None:
        self.payers: list[Payer] = []
        self.lifecycle = LifecycleRecorder()
        self.batches = Batches(self.lifecycle)
        self._numbers: dict[Payer, int] = {}
        self._numbering = threading.RLock()  # not `_lock`, which a report holds for long
        self._start = 0  # the position before which records do not count
        self._patterns = StepPatterns(self.payers)
        self._cutter = StepCutter()
        self._history = History()
        self.stopwatch = self._history.stopwatch
        self.warm_ups = 0  # those that Python has signalled
        with _lock:
            collect()
            self.channel = next(_channels)
            _journals.add(self)

    def number(self, payer: Payer) -> int:
        """The number that stands for `site` in a record."""
        number = self._numbers.get(payer)
        if number is None:
            with self._numbering:
                number = self._numbers.setdefault(payer, len(self.payers))
                if number == len(self.payers):
                    self.payers.append(payer)
        return number

    def signal(self, signal: Signal, thread_id: int = 0) -> None:
        self.warm_ups += signal is Signal.WARM_UP
        _core.write((self.channel, signal, 0), thread_id)

    def snapshot(self) -> History:
        """A private copy of all whole steps so far."""
        unreached = collect_all()
        with _lock:
            history = copy.deepcopy(self._history)
            history.add(self._cutter.waiting(), self._patterns, self.lifecycle)
            history.dropped.missing = self._cutter.dropped
            history.dropped.stuck_seconds = STUCK_SECONDS if unreached else None
            return history

    def clear(self) -> None:
        unreached = collect_all()
        with _lock:
            # One of these may be the first step, and then the next is not.
            self._history.add(self._cutter.waiting(), self._patterns, self.lifecycle)
            self._history.clear()
            self.batches.clear()
            self.lifecycle.clear()
            self._cutter.forget_waiting()
            if unreached:  # they must not turn up once the GPU goes on
                self._start = _core.position()
                self._cutter.lose(0)
            self._cutter.dropped = 0

    def take(self, records: Records, lost: int) -> None:
        """Read this model's records among `records`, which follow a gap of `lost` records."""
        records = select(records, records["channel"] == self.channel)
        if lost and (len(records) or self._cutter.busy):
            self._cutter.lose(lost)
            self.stopwatch.lose()
        if (is_stopwatch := records["code"] <= Signal.STOPWATCH_START).any():
            self.stopwatch.feed(select(records, is_stopwatch))
            records = select(records, ~is_stopwatch)
        if len(records):
            self._history.add(self._cutter.feed(records), self._patterns, self.lifecycle)


def new_thread_id() -> int:
    """For a thread's records."""
    return next(_thread_ids) % _core.MAX_THREAD_ID + 1


def collect() -> None:
    """Move what the recorder holds into the journals, as far as the GPUs have got."""
    global _position
    with _lock:
        records, _position, lost = _core.harvest(_position)
        unserved = list(_journals)
        try:
            while unserved:
                stale = max(unserved[-1]._start - (_position - len(records)), 0)
                unserved[-1].take(records[stale:], 0 if stale else lost)
                unserved.pop()
        finally:
            for journal in unserved:  # after Ctrl-C, so that no step is read across the gap
                journal._cutter.lose(len(records))


def collect_all() -> bool:
    """Wait for the markers written so far, and return True if a GPU is stuck before one of them.

    Polling leaves Ctrl-C and other threads working.
    """
    global _stuck_at
    end, reached, deadline = _core.position(), None, 0.0
    collect()
    while _position < end:
        if _position != reached:
            reached, deadline = _position, time.monotonic() + STUCK_SECONDS
        if reached == _stuck_at or time.monotonic() > deadline:
            _stuck_at = reached
            return True
        time.sleep(_POLL_SECONDS)
        collect()
    return False


def collected_until() -> int:
    return _position


def collection_is_due() -> bool:
    return _core.position() - _position >= _READ_EVERY


def collect_if_due() -> None:
    """Call this between steps, so that the recorder does not fill up. It waits for no report."""
    if collection_is_due() and _lock.acquire(blocking=False):
        try:
            collect()
        finally:
            _lock.release()
