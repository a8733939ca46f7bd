"""How much of the difference between two runs the machine may explain."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from typing import NamedTuple

from layerclock._model.profile import Profile
from layerclock._model.run import Machine

_LEAST_OTHERS = 0.1  # cores. Without other processes, threads wait only for each other.
_MOST_WAITING = 0.9
_NOTABLE = 1.1
_SPOILT = 1.25  # the factor by which a run's machine may be worse than the best on its side
_MOST_UNKNOWN = 1.5


class Handicap(NamedTuple):
    """The factor by which one side may take longer for its machine alone, and the evidence."""

    factor: float = 1.0
    reason: str = ""

    @property
    def is_notable(self) -> bool:
        return self.factor >= _NOTABLE


def handicap(runs: Sequence[Profile], others: Sequence[Profile], drift: float) -> Handicap:
    """That of `runs`. `drift` is how many times as long as in `others` most of their parts take."""
    own, other = _typical(runs), _typical(others)
    if own and other:
        return _handicap(own, other)
    reason = f"most parts take {drift:.2f}× as long, and a profile is too old to tell why"
    return Handicap(min(max(drift, 1.0), _MOST_UNKNOWN), reason)


def unspoilt(runs: Sequence[Profile]) -> list[Profile]:
    """Without those that had a much busier or slower machine than another."""
    machines = [(run, _typical([run])) for run in runs]
    known = [machine for _, machine in machines if machine]
    return [
        run
        for run, own in machines
        if not own or all(_handicap(own, x).factor < _SPOILT for x in known)
    ] or list(runs)


def processors(runs: Sequence[Profile]) -> set[str]:
    return {run._run.machine.processor for run in runs if run._run and run._run.machine}


def _handicap(own: Machine, other: Machine) -> Handicap:
    # A slow processor does not lengthen a wait, as for a disk.
    computing = 1.0 if own.cpu is None else min(own.cpu, 1.0)
    speed = own.probe / other.probe
    slower = Handicap(
        1 + max(speed - 1, 0.0) * computing,
        f"the same arithmetic took the processor {speed:.2f}× as long",
    )
    taken = (own.others or 0.0) - (other.others or 0.0)
    if taken < _LEAST_OTHERS or own.waiting is None or other.waiting is None:
        return slower
    waiting = min(max(own.waiting - other.waiting, 0.0), _MOST_WAITING)
    busier = Handicap(1 / (1 - waiting), f"other processes took {taken:.1f} more cores")
    return Handicap(slower.factor * busier.factor, max(slower, busier).reason)


def _typical(runs: Sequence[Profile]) -> Machine | None:
    machines = [run._run.machine for run in runs if run._run and run._run.machine]
    if len(machines) < len(runs):
        return None

    def median(name: str) -> float | None:
        values = [value for each in machines if (value := getattr(each, name)) is not None]
        return statistics.median(values) if values else None

    probe = statistics.median(each.probe for each in machines)
    return Machine(machines[0].processor, probe, *map(median, ("cpu", "waiting", "others")))
