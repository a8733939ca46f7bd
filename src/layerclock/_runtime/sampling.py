"""Choose the steps to time, and measure what timing them costs."""

from __future__ import annotations

import random
import statistics
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from layerclock._analysis.steps import Records
from layerclock._model.records import Mode, Signal

_FIRST_MEASURED = 8  # untimed steps that are measured at once, so that a short run has some
_KEPT_STEPS = 256


class Turn(NamedTuple):
    timed: bool
    measured: bool  # whether to measure the step as a whole


class Sampler:
    """Times one step in each block of `every`, at a place that varies from block to block.

    The place depends on the block's number alone. So two models that train in step are timed in
    step, and nobody's random generator is touched.
    """

    def __init__(self, every: int, loop: int = 0) -> None:
        self._every = every
        self.loop = loop  # its number among the `Laps`
        self.restart()

    def restart(self) -> None:
        self._count = 0
        self._chosen = 0  # the count of the next step to time
        self._untimed = 0
        self._owed = False

    def next(self) -> Turn:
        if self._owed:
            self._owed = False
            return Turn(timed=True, measured=True)
        count, self._count = self._count, self._count + 1
        if count >= self._chosen:
            block = count // self._every + 1
            self._chosen = block * self._every + random.Random(block).randrange(self._every)
            return Turn(timed=True, measured=True)
        self._untimed += 1  # the first of these compiles the untouched function
        early = self._untimed <= _FIRST_MEASURED
        return Turn(
            timed=False, measured=self._untimed > 1 and (early or count + 1 == self._chosen)
        )

    def skip(self) -> bool:
        """Count the next step if it is neither timed nor measured, as most are."""
        if self._owed or self._untimed < _FIRST_MEASURED or self._count + 1 >= self._chosen:
            return False
        self._count += 1
        return True

    def repeat(self) -> None:
        """The timed step turned out to be warm-up, so the next one takes its place."""
        self._owed = True


def stopwatch_tag(loop: int, timed: bool) -> int:
    return 2 * loop + timed


@dataclass
class _Loop:
    """The latest laps of one step function, in nanoseconds."""

    mode: Mode | None  # None if it is not known
    untimed: deque[int] = field(default_factory=lambda: deque(maxlen=_KEPT_STEPS))
    timed: deque[int] = field(default_factory=lambda: deque(maxlen=_KEPT_STEPS))
    last_end: int = 0


class Overhead(NamedTuple):
    ratio: float
    stopwatch: int  # of the kind that has fewer


class Stopwatch:
    """Timed and untimed steps, measured alike: from just outside."""

    def __init__(self) -> None:
        self._loops: list[_Loop] = []
        self._begun: dict[tuple[int, int], int] = {}  # by lane and tag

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

    def lose(self) -> None:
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
