"""One model's, or one replica's, share of the process's recorder."""

from __future__ import annotations

import copy
import time

import numpy as np

from layerclock import _core
from layerclock._analysis.batches import Batches
from layerclock._analysis.collector import collector
from layerclock._analysis.history import Context, History
from layerclock._analysis.intervals import Records, select
from layerclock._analysis.lifecycle_recorder import LifecycleRecorder
from layerclock._analysis.loop_steps import Tools
from layerclock._analysis.pauses import Pauses
from layerclock._analysis.steps import StepCutter
from layerclock._analysis.totals import StepPatterns
from layerclock._locks import new_lock
from layerclock._model.records import Payer, Signal


class Journal:
    """Hands out the numbers that markers carry, and keeps what their records add up to."""

    def __init__(self, pauses: Pauses = collector.pauses) -> None:
        self.payers: list[Payer] = []
        self.lifecycle = LifecycleRecorder()
        self.batches = Batches(self.lifecycle)
        self._numbers: dict[Payer, int] = {}
        self._numbering = new_lock()  # not the collector's, which a report holds for long
        self.start = 0  # the position before which records do not count
        self._patterns, self._pauses = StepPatterns(self.payers), pauses
        self._history = History()
        self.cutter = StepCutter(self._history.dropped, pauses)
        self.stopwatch = self._history.stopwatch
        self.warm_ups = 0  # those that Python has signalled
        self.channel = 0  # its number in the records, which the collector hands out
        collector.subscribe(self)

    def number(self, payer: Payer) -> int:
        """The number that stands for `payer` in a record."""
        number = self._numbers.get(payer)
        if number is None:
            with self._numbering:
                if (number := self._numbers.get(payer)) is None:
                    self.payers.append(payer)
                    number = self._numbers[payer] = len(self.payers) - 1
        return number

    def signal(self, signal: Signal, thread_id: int = 0) -> None:
        self.warm_ups += signal is Signal.WARM_UP
        _core.write((self.channel, signal, 0), thread_id)

    def note_trace(self) -> None:
        """The model is being traced, perhaps for the step that comes next."""
        self._history.wall_clock.note_trace(time.monotonic_ns())

    def fill_lifecycle_from_loop(self) -> None:
        """For a trainer whose steps are seen as those of the user's own loop are."""
        self._history.loop_spans = LifecycleRecorder()

    def snapshot(self) -> History:
        """A private copy of all whole steps so far."""
        unreached = collector.collect_all()
        with collector.lock:
            history = copy.deepcopy(self._history)
            history.add(self.cutter.waiting(), self._context, is_last=True)
            history.dropped.under_way = self.cutter.under_way
            history.dropped.stuck_seconds = collector.stuck_seconds if unreached else None
            return history

    def clear(self) -> None:
        unreached = collector.collect_all()
        with collector.lock:
            # One of these may be the first step, and then the next is not.
            self._history.add(self.cutter.waiting(), self._context, is_last=True)
            self._history.clear()
            self.batches.clear()
            self.lifecycle.clear()
            self.cutter.forget_waiting()
            if unreached:  # they must not turn up once the GPU goes on
                self.start = _core.position()
                self.cutter.lose(0)
            self.cutter.dropped = self._history.dropped

    def take(self, records: Records, lost: int) -> None:
        """Read this model's records among `records`, which follow a gap of `lost` records."""
        records = select(records, records["channel"] == self.channel)
        if lost and (len(records) or self.cutter.busy):
            self.cutter.lose(lost)
            self.stopwatch.forget_running()
            self._history.wall_clock.lose()
        if not len(records):
            return
        self._history.evidence.take(collector.monitor, *map(int, records["time"][[0, -1]]))
        is_activity = records["code"] == Signal.ACTIVITY
        is_stopwatch = np.isin(records["code"], (Signal.STOPWATCH_START, Signal.STOPWATCH_STOP))
        if is_stopwatch.any():
            self.stopwatch.feed(select(records, is_stopwatch))
        steps, pieces = self.cutter.feed(select(records, ~(is_activity | is_stopwatch)))
        self._history.wall_clock.feed(pieces, select(records, is_activity), self._pauses)
        self._history.add(steps, self._context)

    @property
    def _context(self) -> Context:
        tools = Tools(self.payers, self.number, self._pauses, self.cutter.has_updates)
        return Context(self._patterns, self.lifecycle, tools)
