"""What `costs=True` adds to a profile: the work that a step does, and the memory that it holds."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import astuple, dataclass
from typing import Literal, NewType, TypeAlias

from layerclock._model.records import Shape

Flops = NewType("Flops", int)  # a saved profile allows more of these than of anything else
Bound: TypeAlias = Literal["arithmetic", "memory", "launches"]


@dataclass(frozen=True)
class Work:
    """That of one pass of a layer in a step, without the layer's children."""

    flops: Flops = Flops(0)  # of products and convolutions
    bytes: int = 0  # that must move: its inputs, weights and results
    traffic: int = 0  # the bytes that its ops read and write one by one, temporaries included
    ops: int = 0
    uncounted: tuple[str, ...] = ()  # the ops whose FLOPs are not known
    least: float | None = None  # the seconds that `flops` and `bytes` take at the roofline
    bound: Bound | None = None  # which limit takes longest for the ops as they are


@dataclass(frozen=True)
class Memory:
    """In bytes, without a layer's children. What layers share is in the first of them."""

    weights: int = 0
    gradients: int = 0
    optimizer: int = 0
    saved: int = 0  # by the forward pass for the backward pass

    @property
    def total(self) -> int:
        return sum(astuple(self))

    @classmethod
    def sum(cls, parts: Iterable[Memory]) -> Memory:
        return cls(*map(sum, zip(*map(astuple, parts), strict=True)))


@dataclass(frozen=True)
class Peak:
    dtype: str
    flops: Flops  # a second


@dataclass(frozen=True)
class Bandwidth:
    working_set: int  # bytes
    bytes: int  # a second


@dataclass(frozen=True)
class Roofline:
    """The best that a framework's own kernels reach on one device."""

    device: str
    peaks: tuple[Peak, ...]  # that of the data type with most of the step's FLOPs first
    bandwidths: tuple[Bandwidth, ...]  # the smallest working set first
    launch: float  # the seconds that an op takes however small it is
    was_busy: bool = False  # other processes ran while it was measured, so it may be too low

    def peak(self, dtype: str) -> float:
        return next((each for each in self.peaks if each.dtype == dtype), self.peaks[0]).flops

    def bandwidth(self, working_set: float) -> float:
        """What fits a cache moves faster. Between two measured sizes, it is interpolated."""
        for small, large in zip(self.bandwidths, self.bandwidths[1:], strict=False):
            if working_set <= small.working_set:
                return small.bytes
            if working_set < large.working_set:
                way = math.log(
                    working_set / small.working_set, large.working_set / small.working_set
                )
                return float(small.bytes * (large.bytes / small.bytes) ** way)
        return self.bandwidths[-1].bytes


@dataclass(frozen=True)
class Costs:
    """What the rows do not have."""

    work: Work | None  # outside the rows, as in the loss. None if no step has been counted.
    memory: Memory  # outside the rows
    roofline: Roofline | None
    batch_shape: Shape | None  # of the step that was counted
    is_estimate: bool  # that step's figures were scaled to a step of another shape
