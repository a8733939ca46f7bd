"""Put the profiles of replicas or workers side by side."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from layerclock._model.profile import Profile

# A replica that is ahead spends these waiting for the others.
WAITING_PHASES = ("reduce", "other")


def busy_seconds(profile: Profile) -> float:
    """A typical step's time without the waiting. All replicas' whole steps are equally long."""
    phases = profile.phases.items()
    return sum(timing.median for phase, timing in phases if timing and phase not in WAITING_PHASES)


def straggler_of(replicas: Sequence[Profile]) -> Profile:
    """The slowest replica's profile, holding all of them as its `replicas`."""
    if len(replicas) == 1:
        return replicas[0]
    return replace(max(replicas, key=busy_seconds), _replicas=tuple(replicas))


def merge(profiles: Iterable[Profile]) -> Profile:
    """Combine the profiles of the workers of one job, given in the order of the workers.

    The result has the figures of the slowest replica and all replicas in `.replicas`. Printed, it
    shows in which layers and phases that replica is behind. Profiles can be sent with `pickle`.
    """
    several = isinstance(profiles, Iterable) and not isinstance(profiles, Profile)
    workers = list(profiles) if several else [None]
    if not all(isinstance(worker, Profile) for worker in workers):
        raise TypeError(
            "merge takes a list of profiles, one from layerclock.report on each worker."
        )
    given = [worker for worker in workers if worker is not None]
    if not given:
        raise ValueError("merge was given no profiles. Pass one for each worker.")
    for number, worker in enumerate(given):
        _check_alike(given[0], worker, number)
    return straggler_of(
        [
            replace(replica, _worker=number)
            for number, worker in enumerate(given)
            for replica in worker.replicas
        ]
    )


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
