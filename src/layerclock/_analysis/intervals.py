"""Steps' records as intervals on one timeline, be it the host's or a GPU's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from layerclock._analysis.pauses import Pauses
from layerclock._model.records import EXECUTIONS

Records: TypeAlias = NDArray[np.void]
Nanoseconds: TypeAlias = NDArray[np.int64]

# Marks a gap that was made part of a step afterwards. layerclock's own work may lie in it.
BRIDGE_TAG = 1


def select(records: Records, wanted: NDArray[np.bool_]) -> Records:
    """`records[wanted]`, which NumPy would copy field by field."""
    return records if wanted.all() else records.compress(wanted)


def join(pieces: Sequence[Records]) -> Records:
    """`np.concatenate`, which would compare the fields of every piece."""
    return np.frombuffer(b"".join([piece.tobytes() for piece in pieces]), pieces[0].dtype)


class Intervals(NamedTuple):
    """From `starts[i]` to `ends[i]`, placed on the host's clock, the time went to `payers[i]`."""

    payers: NDArray[np.int32]
    executions: NDArray[np.int32]
    streams: NDArray[np.int32]  # of the marker that ends each; 0 is the host
    faults: NDArray[np.int32]  # of either marker
    lengths: Nanoseconds  # as measured, without the corrections for drift that placing them needs
    starts: Nanoseconds
    ends: Nanoseconds
    host_starts: Nanoseconds  # when the host queued those markers
    host_ends: Nanoseconds
    repeats: NDArray[np.int64]  # how many intervals each stands for: 1, unless they are `summed`
    gc: Nanoseconds  # the delay by garbage collection, which `lengths` leaves out
    host_lengths: Nanoseconds  # without garbage collection too

    @classmethod
    def of(cls, steps: Sequence[Sequence[Records]], pauses: Pauses) -> Intervals:
        """Each step is in pieces. A piece has one interval fewer than it has records."""
        pieces = [piece for step in steps for piece in step]
        records = join(pieces)
        opening = np.delete(np.arange(len(records)), np.cumsum(list(map(len, pieces))) - 1)
        closing = opening + 1
        host = times = measured = records["time"]
        # A collection holds up only Python, and a GPU only once that has worked off its queue.
        in_python = records["execution"][opening] == EXECUTIONS.index("eager")
        gc = host_gc = pauses.gc.within(host[opening], host[closing]) * in_python
        is_bridge = records["tag"][opening] == BRIDGE_TAG
        own = host_own = pauses.own.within(host[opening], host[closing]) * is_bridge
        if records["stream"].any():
            measured = np.concatenate(list(map(_measured, pieces)))
            times = np.concatenate([placed(join(step)) for step in steps])
            gc = np.minimum(pauses.gc.within(times[opening], host[closing]), host_gc)
            own = np.minimum(pauses.own.within(times[opening], host[closing]), host_own)
        lengths = measured[closing] - measured[opening]
        lengths = lengths - np.minimum(own, np.maximum(lengths, 0))
        gc = np.minimum(gc, np.maximum(lengths, 0))
        return cls(
            payers=records["code"][opening],
            executions=records["execution"][opening],
            streams=records["stream"][closing],
            faults=np.maximum(records["fault"][opening], records["fault"][closing]),
            lengths=lengths - gc,
            starts=times[opening],
            ends=times[closing],
            host_starts=host[opening],
            host_ends=host[closing],
            repeats=np.ones(len(opening), np.int64),
            gc=gc,
            host_lengths=host[closing] - host[opening] - host_gc - host_own,
        )

    @classmethod
    def joined(cls, parts: Sequence[Intervals]) -> Intervals:
        return cls._make(map(np.concatenate, zip(*parts, strict=True)))

    @classmethod
    def summed(cls, parts: Sequence[Intervals]) -> Intervals:
        """One interval for each payer, in order of first appearance. They form no timeline."""
        whole = cls.joined(parts)
        keys = whole.payers.astype(np.int64) << 32 | whole.streams << 8 | whole.executions
        _, firsts, groups = np.unique(keys, return_index=True, return_inverse=True)
        order = np.argsort(firsts)

        def total(column: NDArray[np.int64]) -> NDArray[np.int64]:
            np.add.at(totals := np.zeros(len(firsts), np.int64), groups, column)
            return totals[order]

        first = cls._make([column[firsts[order]] for column in whole])
        host_ends = first.host_starts + total(whole.host_ends - whole.host_starts)
        return first._replace(
            faults=np.full(len(firsts), whole.faults.max()),
            lengths=total(whole.lengths),
            ends=host_ends + first.ends - first.host_ends,
            host_ends=host_ends,
            repeats=total(whole.repeats),
            gc=total(whole.gc),
            host_lengths=total(whole.host_lengths),
        )

    def part(self, start: int, stop: int) -> Intervals:
        return Intervals._make([column[start:stop].copy() for column in self])


def placed(step: Records) -> Nanoseconds:
    """The times of markers on the host's clock. None is before the one that it follows."""
    on_gpu = step["device_time"] + step["offset"]
    return np.maximum.accumulate(np.where(step["stream"] > 0, on_gpu, step["time"]))


def _measured(piece: Records) -> Nanoseconds:
    """When all the work before each marker was done.

    A stream is shifted as a whole, so that the times between its markers stay as measured.
    """
    times: Nanoseconds = piece["time"].copy()
    for stream in np.unique(piece["stream"][piece["stream"] > 0]):
        own = piece["stream"] == stream
        times[own] = piece["device_time"][own] + piece["offset"][own][-1]
    return np.maximum.accumulate(times)
