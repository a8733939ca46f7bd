"""A time from one run or several, and the range in which another run may find it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from layerclock._model.profile import Timing

# Two such ranges of a median fail to overlap by chance about 3 times in 1,000.
_ERRORS = 2.1
# Two runs differ by more than their number of steps explains, and the more so the more their steps
# differ. So a range reaches the quartiles, within these bounds.
_LEAST_WIDTH, _MOST_WIDTH = 0.025, 0.15
_REACH_OF_FEW = 2


class Estimate(NamedTuple):
    value: float
    low: float
    high: float

    def times(self, factor: float) -> Estimate:
        return Estimate(*(each * factor for each in self))


def around(value: float, width: float) -> Estimate:
    return Estimate(value, value / (1 + width), value * (1 + width))


def median_of(timing: Timing) -> Estimate:
    samples, median = timing.samples or (timing.median,), timing.median
    low, high = _range_of_median(samples)
    first, third = np.quantile(samples, [0.25, 0.75]).tolist()
    least, most = around(median, _LEAST_WIDTH), around(median, _MOST_WIDTH)
    return Estimate(
        median,
        min(low, least.low, max(first, most.low)),
        max(high, least.high, min(third, most.high)),
    )


def pooled(runs: Sequence[Estimate]) -> Estimate:
    """More runs narrow the range of each, and show how far runs really lie apart."""
    values = [each.value for each in runs]
    value, low, high = np.median(runs, axis=0).tolist()
    # Three runs all lie above three others once in 20, so a few reach beyond their extremes.
    reach = 1 + _REACH_OF_FEW / len(runs)
    lowest, highest = (value + (each - value) * reach for each in _range_of_median(values))
    root, least = math.sqrt(len(runs)), around(value, _LEAST_WIDTH)
    return Estimate(
        value,
        min(max(lowest, 0.0), least.low, value - (value - low) / root),
        max(highest, least.high, value + (high - value) / root),
    )


def _range_of_median(values: Sequence[float]) -> tuple[float, float]:
    """By rank, which holds for any distribution."""
    reach = min(_ERRORS / 2 / math.sqrt(len(values)), 0.5)
    low, high = np.quantile(values, [0.5 - reach, 0.5 + reach]).tolist()
    return low, high
