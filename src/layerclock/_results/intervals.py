"""A step's records as intervals on one timeline, be it the host's or a GPU's."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from layerclock._results.sites import Fault
from layerclock._results.steps import Records, Step

Nanoseconds = NDArray[np.int64]


class Intervals(NamedTuple):
    """From `starts[i]` to `ends[i]`, placed on the host's clock, the time went to `sites[i]`."""

    sites: NDArray[np.int32]
    sources: NDArray[np.int32]
    streams: NDArray[np.int32]  # of the marker that ends each; 0 is the host
    starts: Nanoseconds
    ends: Nanoseconds
    host_starts: Nanoseconds  # when the host queued those markers
    host_ends: Nanoseconds

    @classmethod
    def of(cls, step: Step) -> Intervals:
        columns = [_columns(piece) for piece in step.pieces]
        return cls._make(map(np.concatenate, zip(*columns, strict=True)))


def fault_in(step: Step) -> Fault:
    return Fault(max(int(piece["fault"].max()) for piece in step.pieces))


def _columns(piece: Records) -> tuple[NDArray[Any], ...]:
    host, streams = piece["time"], piece["stream"]
    times = _times_reached(piece) if streams.any() else host
    heads = piece["site"][:-1], piece["source"][:-1]
    return *heads, streams[1:], times[:-1], times[1:], host[:-1], host[1:]


def _times_reached(piece: Records) -> Nanoseconds:
    """When all the work before each marker was done.

    A stream is shifted as a whole, so that the times between its markers stay as measured.
    """
    times: Nanoseconds = piece["time"].copy()
    for stream in np.unique(piece["stream"][piece["stream"] > 0]):
        own = piece["stream"] == stream
        times[own] = piece["device_time"][own] + piece["offset"][own][-1]
    return np.maximum.accumulate(times)
