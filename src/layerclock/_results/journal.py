"""One model's, or one replica's, share of the process's recorder."""

from __future__ import annotations

import copy
import itertools
import threading
import time
import weakref

from layerclock import _core
from layerclock._results.batches import Batches
from layerclock._results.history import History
from layerclock._results.lifecycle import LifecycleRecorder
from layerclock._results.sites import Signal, Site
from layerclock._results.steps import Records, StepCutter, select
from layerclock._results.tally import Routes

# Reading in large batches is cheap, and most records and CUDA events stay free for a long step.
_READ_EVERY = _core.MAX_EVENTS // 4
_POLL_SECONDS = 0.001

_lock = threading.RLock()
_journals: weakref.WeakSet[Journal] = weakref.WeakSet()
_channels = itertools.count(1)
_lanes = itertools.count()
_position = 0


class Journal:
    """Hands out the numbers that markers carry, and keeps what their records add up to."""

    def __init__(self) -> None:
        self.sites: list[Site] = []
        self.lifecycle = LifecycleRecorder()
        self.batches = Batches(self.lifecycle)
        self._numbers: dict[Site, int] = {}
        self._routes = Routes(self.sites)
        self._cutter = StepCutter()
        self._history = History()
        self.laps = self._history.laps
        self.warm_ups = 0  # those that Python has signalled
        with _lock:
            collect()
            self.channel = next(_channels)
            _journals.add(self)

    def number(self, site: Site) -> int:
        """The number that stands for `site` in a record."""
        number = self._numbers.get(site)
        if number is None:
            with _lock:
                number = self._numbers.setdefault(site, len(self.sites))
                if number == len(self.sites):
                    self.sites.append(site)
        return number

    def signal(self, signal: Signal, lane: int = 0) -> None:
        self.warm_ups += signal is Signal.WARM_UP
        _core.write((self.channel, signal, 0), lane)

    def snapshot(self) -> History:
        """A private copy of all whole steps so far."""
        collect_all()
        with _lock:
            history = copy.deepcopy(self._history)
            history.add(self._cutter.waiting(), self._routes, self.lifecycle)
            history.losses.missing = self._cutter.dropped
            return history

    def clear(self) -> None:
        collect_all()
        with _lock:
            # One of these may be the first step, and then the next is not.
            self._history.add(self._cutter.waiting(), self._routes, self.lifecycle)
            self._history.clear()
            self.batches.clear()
            self.lifecycle.clear()
            self._cutter.forget_waiting()
            self._cutter.dropped = 0

    def take(self, records: Records, lost: int) -> None:
        """Read this model's records among `records`, which follow a gap of `lost` records."""
        records = select(records, records["channel"] == self.channel)
        if lost and (len(records) or self._cutter.busy):
            self._cutter.lose(lost)
            self.laps.lose()
        if (is_lap := records["site"] <= Signal.LAP_BEGIN).any():
            self.laps.feed(select(records, is_lap))
            records = select(records, ~is_lap)
        if len(records):
            self._history.add(self._cutter.feed(records), self._routes, self.lifecycle)


def new_lane() -> int:
    """For a thread's records."""
    return next(_lanes) % _core.MAX_LANE + 1


def collect() -> None:
    """Move what the recorder holds into the journals, as far as the GPUs have got."""
    global _position
    with _lock:
        records, _position, lost = _core.harvest(_position)
        unserved = list(_journals)
        try:
            while unserved:
                unserved[-1].take(records, lost)
                unserved.pop()
        finally:
            for journal in unserved:  # after Ctrl-C, so that no step is read across the gap
                journal._cutter.lose(len(records))


def collect_all() -> None:
    """Wait for the markers written so far. Polling leaves Ctrl-C and other threads working."""
    end = _core.position()
    collect()
    while _position < end:
        time.sleep(_POLL_SECONDS)
        collect()


def collected_until() -> int:
    return _position


def collection_is_due() -> bool:
    """Ask this between steps, often enough that the recorder does not fill up."""
    return _core.position() - _position >= _READ_EVERY
