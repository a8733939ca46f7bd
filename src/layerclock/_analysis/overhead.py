"""What timing costs: timed and untimed steps, each measured as a whole from just outside."""

from __future__ import annotations

import statistics
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from layerclock._analysis.intervals import Records
from layerclock._model.records import Mode, Signal

_KEPT_STEPS = 256


def stopwatch_tag(loop: int, timed: bool) -> int:
    return 2 * loop + timed


@dataclass
class _Loop:
    """The latest steps of one step function, in nanoseconds."""

    mode: Mode | None  # None if it is not known
    untimed: deque[int] = field(default_factory=lambda: deque(maxlen=_KEPT_STEPS))
    timed: deque[int] = field(default_factory=lambda: deque(maxlen=_KEPT_STEPS))
    last_end: int = 0


class Overhead(NamedTuple):
    ratio: float
    steps: int  # of the kind that has fewer


class Stopwatch:
    def __init__(self) -> None:
        self._loops: list[_Loop] = []
        self._begun: dict[tuple[int, int], int] = {}  # by thread and tag

    def add_loop(self, mode: Mode | None) -> int:
        self._loops.append(_Loop(mode))
        return len(self._loops) - 1

    def feed(self, records: Records) -> None:
        columns = ["time", "code", "tag", "thread_id", "device_time", "stream", "fault"]
        for host, signal, tag, thread_id, device, stream, fault in records[columns].tolist():
            time, begun = device if stream else host, self._begun.pop((thread_id, tag), None)
            if signal == Signal.STOPWATCH_START and not fault:
                self._begun[thread_id, tag] = time
            elif signal == Signal.STOPWATCH_STOP and begun is not None and not fault:
                loop = self._loops[tag // 2]
                (loop.timed if tag % 2 else loop.untimed).append(time - begun)
                loop.last_end = host

    def forget_running(self) -> None:
        self._begun.clear()

    def clear(self) -> None:
        self._loops = [_Loop(loop.mode) for loop in self._loops]

    def overhead(self, mode: Mode, since: int) -> Overhead | None:
        """That of the step functions of `mode` that have run since a time on the host's clock."""
        loops = [
            loop
            for loop in self._loops
            if loop.mode in (mode, None) and loop.last_end >= since and loop.timed and loop.untimed
        ]
        untimed = sum(statistics.median(loop.untimed) for loop in loops)
        if not untimed:
            return None
        return Overhead(
            sum(statistics.median(loop.timed) for loop in loops) / untimed,
            min(min(len(loop.timed), len(loop.untimed)) for loop in loops),
        )
