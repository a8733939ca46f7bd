"""Put the profiles of replicas or workers side by side."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import islice

from layerclock._model.profile import Profile
from layerclock._model.run import OUTSIDE_STEP

_NOTABLE = 0.02  # of the step
_MOST_NAMED = 8


def waiting_phases(replicas: Sequence[Profile]) -> tuple[str, ...]:
    """Where a replica that is ahead waits. Those of one process also wait for its step to end."""
    workers = {replica._worker for replica in replicas}
    return ("reduce",) if len(workers) == len(replicas) else ("reduce", "other")


def seconds_by_phase(profile: Profile) -> dict[str, float]:
    """In a typical step, with the time before it."""
    seconds = {phase: timing.median for phase, timing in profile.phases.items() if timing}
    if profile._run and (between := profile._run.spent("between")).count > 1:
        usual = (between.seconds - between.longest) / max(profile._run.steps - 1, 1)
        seconds |= (
            {OUTSIDE_STEP["between"]: usual} if usual > _NOTABLE * profile.step.median else {}
        )
    return seconds


def busy_seconds(profile: Profile, replicas: Sequence[Profile]) -> float:
    """A typical step's time without the waiting. All replicas' whole steps are equally long."""
    waiting = waiting_phases(replicas)
    return sum(each for phase, each in seconds_by_phase(profile).items() if phase not in waiting)


def slowest_of(replicas: Sequence[Profile]) -> Profile:
    return max(replicas, key=lambda replica: busy_seconds(replica, replicas))


def straggler_of(replicas: Sequence[Profile]) -> Profile:
    """The slowest replica's profile, holding all of them as its `replicas`."""
    if len(replicas) == 1:
        return replicas[0]
    return replace(slowest_of(replicas), _replicas=tuple(replicas))


def merge(workers: Mapping[int, Profile], count: int) -> Profile:
    """The profiles of some of a job's `count` workers, by their numbers."""
    for number, worker in workers.items():
        _check_alike(workers[min(workers)], worker, number)
    merged = straggler_of(
        [
            replace(replica, _worker=number)
            for number, worker in sorted(workers.items())
            for replica in worker.replicas
        ]
    )
    if len(workers) == count:
        return merged
    missing = islice((number for number in range(count) if number not in workers), _MOST_NAMED)
    note = (
        f"Only {len(workers):,} of {count:,} workers have a profile. Among those that have none: "
        f"{', '.join(map(str, missing))}."
    )
    return replace(merged, notes=(*merged.notes, note))


def _check_alike(first: Profile, other: Profile, number: int) -> None:
    if other.mode != first.mode:
        raise ValueError(
            f"Profile {number} is of mode {other.mode!r} and profile 0 of mode {first.mode!r}. "
            "Pass the same mode to layerclock.report on each worker."
        )
    if odd := {row.path for row in first} ^ {row.path for row in other}:
        raise ValueError(
            f"Only one of profiles 0 and {number} has a layer {min(odd)!r}. Merge profiles of "
            "one model, with the same layer names and the same depth= and only=."
        )
