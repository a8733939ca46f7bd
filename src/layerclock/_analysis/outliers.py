"""Blocks and layers that are clearly slower than their like."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from layerclock._analysis.costs import is_estimate
from layerclock._analysis.groups import Group
from layerclock._analysis.noise import median_of, pooled
from layerclock._model.profile import Profile, Row, Timing

_LEAST_ALIKE = 3  # of two, either may be the odd one
_LEAST_STEPS = 5
_LEAST_RATIO, _FAR_MORE = 1.5, 2
_LEAST_SHARE = 0.005  # of the step
_MOST_OF_IT = 2 / 3


class Outlier(NamedTuple):
    row: Row
    seconds: float  # its median, both passes together
    usual: float  # that of the others
    others: int

    @property
    def excess(self) -> float:
        return self.seconds - self.usual


def outliers_in(groups: Sequence[Group], profile: Profile) -> list[Outlier]:
    """Largest first. A block is named, unless one layer in it accounts for most of its excess."""
    inputs = _inputs(profile)
    found = [
        each
        for group in groups
        for alike in _of_one_shape(group, inputs)
        for each in _slower(alike, _LEAST_SHARE * profile.step.median)
    ]

    def holds(outer: Outlier, inner: Outlier) -> bool:
        return inner.row.path.startswith(f"{outer.row.path}/")

    found = [
        each
        for each in found
        if not any(holds(each, x) and x.excess > _MOST_OF_IT * each.excess for x in found)
    ]
    found = [each for each in found if not any(holds(x, each) for x in found)]
    return sorted(found, key=lambda each: -each.excess)


def heaviest_in(group: Group, column: str) -> tuple[Row, Timing] | None:
    """The row that takes far more than the others of its group, whatever their shapes."""
    timed = [(row, timing) for row in group.rows if (timing := getattr(row, column))]
    if len(timed) < _LEAST_ALIKE:
        return None
    *_, (_, second), (row, first) = sorted(timed, key=lambda each: each[1].total)
    return (row, first) if first.total >= _FAR_MORE * second.total else None


def _inputs(profile: Profile) -> dict[str, Hashable]:
    """An input's shape is not recorded, so the output of the layer before stands in for it."""
    inputs: dict[str, Hashable] = {}
    running: list[Row] = []
    latest = None
    for row in profile.layers:
        while running and running[-1].depth >= row.depth:
            latest = running.pop().output_shape or latest
        inputs[row.path] = latest
        running.append(row)
    return inputs


def _of_one_shape(group: Group, inputs: Mapping[str, Hashable]) -> list[list[Row]]:
    shapes = defaultdict[Hashable, list[Row]](list)
    for row in group.rows:
        # A share of a fused kernel says little about the layer that is given it.
        if row._both and row._both.count >= _LEAST_STEPS and not is_estimate(row._both):
            shape = inputs[row.path], row.output_shape, row.params
            shapes[shape, row.calls, bool(row.backward)].append(row)
    return [rows for rows in shapes.values() if len(rows) >= _LEAST_ALIKE]


def _slower(alike: Sequence[Row], least: float) -> Iterator[Outlier]:
    """Beyond the noise of its own steps, and beyond how much the others differ among themselves."""
    medians = {row.path: row._both.median for row in alike if row._both}
    limit = _LEAST_RATIO * statistics.median_low(medians.values())
    usual = [row._both for row in alike if row._both and row._both.median <= limit]
    slow = [row for row in alike if medians[row.path] > limit]
    if not slow or len(usual) <= len(slow):
        return
    ranges = [median_of(timing) for timing in usual]
    typical, highest = pooled(ranges).value, max(each.high for each in ranges)
    for row in slow:
        if row._both and row._both.median - typical >= least and median_of(row._both).low > highest:
            yield Outlier(row, row._both.median, typical, len(usual))
