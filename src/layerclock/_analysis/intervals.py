"""Steps' records as intervals on one timeline, be it the host's or a GPU's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from layerclock._analysis.steps import Records, join

Nanoseconds = NDArray[np.int64]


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

    @classmethod
    def of(cls, steps: Sequence[Sequence[Records]]) -> Intervals:
        """Each step is in pieces. A piece has one interval fewer than it has records."""
        pieces = [piece for step in steps for piece in step]
        records = join(pieces)
        opening = np.delete(np.arange(len(records)), np.cumsum(list(map(len, pieces))) - 1)
        closing = opening + 1
        host = times = measured = records["time"]
        if records["stream"].any():
            measured = np.concatenate(list(map(_measured, pieces)))
            times = np.concatenate([_placed(join(step)) for step in steps])
        return cls(
            payers=records["code"][opening],
            executions=records["execution"][opening],
            streams=records["stream"][closing],
            faults=np.maximum(records["fault"][opening], records["fault"][closing]),
            lengths=measured[closing] - measured[opening],
            starts=times[opening],
            ends=times[closing],
            host_starts=host[opening],
            host_ends=host[closing],
        )

    def part(self, start: int, stop: int) -> Intervals:
        return Intervals._make([column[start:stop].copy() for column in self])


def _placed(step: Records) -> Nanoseconds:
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
