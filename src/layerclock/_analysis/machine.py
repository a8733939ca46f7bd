"""Evidence of how fast and how busy the machine is, taken now and then between steps."""

from __future__ import annotations

import math
import os
import platform
import time
from collections import deque
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from layerclock import _core
from layerclock._model.run import Machine

_KEPT = 4096


class Reading(NamedTuple):
    """The rates are those from `since` to `time`, as in `Machine`."""

    since: int
    time: int
    probe: float
    cpu: float | None = None
    waiting: float | None = None
    others: float | None = None


class _Counters(NamedTuple):
    time: int
    cpu: float
    waits: dict[str, int]  # by thread
    busy: float | None  # the seconds of all cores that this process may use


class Monitor:
    def __init__(self) -> None:
        self.readings: deque[Reading] = deque(maxlen=_KEPT)
        self._last: _Counters | None = None

    def read(self) -> None:
        now = _Counters(time.monotonic_ns(), time.process_time(), _waits(), _busy_seconds())
        last, self._last, probe = self._last, now, _core.probe_speed() / 1e9
        if last is None or now.cpu < last.cpu:  # a forked child starts again from zero
            self.readings.append(Reading(now.time, now.time, probe))
            return
        seconds = (now.time - last.time) / 1e9
        cpu = (now.cpu - last.cpu) / seconds
        waited = sum(max(wait - last.waits.get(thread, 0), 0) for thread, wait in now.waits.items())
        waiting = waited / 1e9 / seconds if now.waits else None
        others = (now.busy - last.busy) / seconds - cpu if now.busy and last.busy else None
        self.readings.append(Reading(last.time, now.time, probe, cpu, waiting, others))


class Evidence:
    """The readings that were taken during one model's run."""

    def __init__(self) -> None:
        self._start: int | None = None
        self._sums: dict[str, tuple[float, int]] = {}

    def take(self, monitor: Monitor, start: int, end: int) -> None:
        """The model ran from `start` to `end`."""
        self._start = start if self._start is None else self._start
        for reading in reversed(list(monitor.readings)):
            if reading.time < start:
                break
            if reading.time <= end:
                self._add("probe", math.log(reading.probe))
                for name in ("cpu", "waiting", "others") if reading.since >= self._start else ():
                    self._add(name, getattr(reading, name))

    def machine(self) -> Machine | None:
        means = {name: total / count for name, (total, count) in self._sums.items()}
        if "probe" not in means:
            return None
        rates = (
            max(means[name], 0.0) if name in means else None
            for name in ("cpu", "waiting", "others")
        )
        return Machine(processor(), math.exp(means["probe"]), *rates)

    def _add(self, name: str, value: float | None) -> None:
        if value is not None:
            total, count = self._sums.get(name, (0.0, 0))
            self._sums[name] = total + value, count + 1


def _waits() -> dict[str, int]:
    """The nanoseconds that each thread has been ready to run without a core, as Linux counts."""
    waits = {}
    with suppress(OSError):
        for thread in os.listdir("/proc/self/task"):
            with suppress(OSError), open(f"/proc/self/task/{thread}/schedstat", "rb", 0) as file:
                waits[thread] = int(file.read(128).split()[1])
    return waits


def _busy_seconds() -> float | None:
    """Time that a hypervisor gave to another guest is included."""
    with suppress(OSError), open("/proc/stat", "rb") as file:
        cores = {b"cpu%d" % core for core in os.sched_getaffinity(0)}
        rows = [row for row in map(bytes.split, file) if row and row[0] in cores]
        ticks = sum(int(each) for row in rows for each in (*row[1:4], *row[6:9]))
        return ticks / os.sysconf("SC_CLK_TCK")
    return None


@cache
def processor() -> str:
    name = platform.machine()
    with suppress(OSError), open("/proc/cpuinfo", encoding="utf-8", errors="replace") as file:
        name = next((x.partition(":")[2].strip() for x in file if x.startswith("model name")), name)
    return f"{name} ×{os.cpu_count()}"
