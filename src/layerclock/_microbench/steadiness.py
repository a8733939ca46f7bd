"""Judge how well a median is known."""

from __future__ import annotations

import math
import statistics
from dataclasses import replace

from layerclock._model.profile import Row, Timing

_LEAST_STEPS = 8  # fewer give no useful interval for a median
_STEADY = 0.02
_NOISY = 0.05
_RESOLUTION = 1e-6  # seconds. No error below this matters.


def uncertainty(timing: Timing) -> float:
    """Relative to the median: half its 95% interval, or half the drift between the run's halves."""
    samples, count = sorted(timing.samples), len(timing.samples)
    if count < _LEAST_STEPS:
        return math.inf
    low = max(math.floor(count / 2 - 0.98 * math.sqrt(count)), 0)
    halves = timing.samples[: count // 2], timing.samples[count // 2 :]
    early, late = map(statistics.median, halves)
    error = max(samples[count - 1 - low] - samples[low], abs(late - early)) / 2
    return 0.0 if error <= _RESOLUTION else error / (timing.median or _RESOLUTION)


def _worst(row: Row) -> float:
    return max(uncertainty(timing) for timing in (row.forward, row.backward) if timing)


def is_steady(row: Row) -> bool:
    return _worst(row) <= _STEADY


def is_noisy(row: Row) -> bool:
    return _worst(row) > _NOISY


def with_verdict(row: Row) -> Row:
    """`row`, with a note if its medians are not to be relied on."""
    if not is_noisy(row):
        return row
    error = _worst(row)
    cause = "too few steps ran" if error == math.inf else f"a median may be {error:.0%} off"
    noisy = f"noisy: {cause}. Raise budget, or use a quieter machine."
    return replace(row, note=f"{noisy} {row.note}" if row.note else noisy)
