"""A profile's latest steps as Chrome trace events, for Perfetto."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from layerclock._export.tables.prose import where
from layerclock._model.profile import Event, Profile


def steps_of(profile: Profile) -> list[list[Event]]:
    return [list(events) for _, events in groupby(profile.events, key=lambda event: event.step)]


def extent(events: Sequence[Event]) -> tuple[float, float]:
    return min(event.start for event in events), max(event.end for event in events)


def to_trace(profile: Profile) -> dict[str, Any]:
    """Each replica is a process, and each of its devices a thread."""
    origins: dict[int | None, float] = {}  # workers do not share a clock
    for replica in profile.replicas:
        for event in replica.events:
            origins[replica._worker] = min(event.start, origins.get(replica._worker, event.start))
    entries = [
        {**entry, "pid": number}
        for number, replica in enumerate(profile.replicas, 1)
        for entry in _entries(replica, origins.get(replica._worker, 0.0), 1000 * number)
    ]
    return {"traceEvents": entries, "displayTimeUnit": "ms"}


def _entries(profile: Profile, origin: float, first_thread: int) -> Iterator[dict[str, Any]]:
    title = f"{profile.model} ({profile.mode}, {where(profile)})"
    yield {"ph": "M", "name": "process_name", "args": {"name": title}}
    threads: dict[str, int] = {}

    def span(name: str, kind: str, start: float, end: float, track: str) -> dict[str, Any]:
        # Eighths of a microsecond add up exactly, so that no span overshoots its parent's end.
        begin, finish = (round((time - origin) * 8e6) / 8 for time in (start, end))
        thread = threads.setdefault(track, first_thread + len(threads))
        times = {"ts": begin, "dur": finish - begin}
        return {"ph": "X", "name": name, "cat": kind, "tid": thread, **times}

    for track_number, events in _on_tracks(steps_of(profile)):
        suffix = f" #{track_number + 1}" if track_number else ""
        yield span(f"step {events[0].step}", "step", *extent(events), events[0].device + suffix)
        for event in events:
            kind = event.phase if event.path else "phase"
            name = event.path or event.phase
            yield span(name, kind, event.start, event.end, event.device + suffix)
    for track, thread in threads.items():
        yield {"ph": "M", "name": "thread_name", "tid": thread, "args": {"name": track}}


def _on_tracks(steps: list[list[Event]]) -> Iterator[tuple[int, list[Event]]]:
    """Steps that overlap, as those of two threads do, cannot nest on one track."""
    free_from: list[float] = []
    for events in sorted(steps, key=extent):
        start, end = extent(events)
        track_number = next(
            (i for i, time in enumerate(free_from) if time <= start), len(free_from)
        )
        free_from[track_number : track_number + 1] = [end]
        yield track_number, events
