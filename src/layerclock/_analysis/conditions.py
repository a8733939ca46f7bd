"""How much of the difference between two runs the machine may explain."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from typing import NamedTuple

from layerclock._model.profile import Profile
from layerclock._model.run import Machine

_LEAST_OTHERS = 0.1  # cores. Without other processes, threads wait only for each other.
_COST_OF_WAITING = 3  # a thread that has no core also holds up those that need its results
# Work that also waits for memory feels less of a slow processor than the probe's arithmetic does.
_ELASTICITY = 0.6
_NOTABLE, _SERIOUS, _SERIOUS_UNSEEN = 1.1, 1.2, 1.4
_SPOILT = 1.4  # the factor by which a run's machine may be worse than the best on its side
_MOST_UNKNOWN = 1.5


class Handicap(NamedTuple):
    """The factors by which one side may take longer for its machine alone, and the evidence."""

    slow: float = 1.0
    busy: float = 1.0
    reason: str = ""

    @property
    def factor(self) -> float:
        return self.slow * self.busy

    @property
    def is_notable(self) -> bool:
        return self.factor >= _NOTABLE

    @property
    def is_serious(self) -> bool:
        """A smaller one is taken to explain what it can. This leaves a regression open."""
        return self.factor >= _SERIOUS


def handicap(runs: Sequence[Profile], others: Sequence[Profile], drift: float | None) -> Handicap:
    """That of `runs`. `drift` is how many times as long as in `others` most of their parts take."""
    own, other, seen = _typical(runs), _typical(others), max(drift or 1.0, 1.0)
    if not (own and other):
        reason = f"most parts take {seen:.2f}× as long, and a profile is too old to tell why"
        return Handicap(min(seen, _MOST_UNKNOWN), reason=reason)
    found = _handicap(own, other)
    if drift is None or found.slow >= _SERIOUS_UNSEEN:
        return found
    # A shared processor's speed flickers. It excuses no more than most parts have felt.
    return found._replace(slow=min(found.slow, seen**1.5))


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
    slow = 1 + (max(speed, 1.0) ** _ELASTICITY - 1) * computing
    reason = f"the same arithmetic took the processor {speed:.2f}× as long"
    taken = (own.others or 0.0) - (other.others or 0.0)
    if taken < _LEAST_OTHERS or own.waiting is None or other.waiting is None:
        return Handicap(slow, reason=reason)
    busy = 1 + _COST_OF_WAITING * max(own.waiting - other.waiting, 0.0)
    return Handicap(
        slow, busy, reason if slow > busy else f"other processes took {taken:.1f} more cores"
    )


def _typical(runs: Sequence[Profile]) -> Machine | None:
    machines = [run._run.machine for run in runs if run._run and run._run.machine]
    if len(machines) < len(runs):
        return None

    def median(name: str) -> float | None:
        values = [value for each in machines if (value := getattr(each, name)) is not None]
        return statistics.median(values) if values else None

    probe = statistics.median(each.probe for each in machines)
    return Machine(machines[0].processor, probe, *map(median, ("cpu", "waiting", "others")))
