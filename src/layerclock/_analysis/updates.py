"""The optimizer's time by layer: measured where updates run apart, and else split by size."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from layerclock._analysis.costs import children_of
from layerclock._analysis.totals import UNASSIGNED_UPDATES, Figure
from layerclock._model.profile import Row, Timing
from layerclock._model.work import Memory


def with_updates(
    rows: Sequence[Row],
    timings: Mapping[Figure, Timing],
    numbers: Mapping[str, int],
    weights: Mapping[int | None, Memory],
) -> list[Row]:
    """Rows whose updates were not seen share what the optimizer did for no row in particular."""

    def trained(number: int | None) -> int:
        return weights[number].gradients if number in weights else 0

    own = {row.path: timings.get(Figure("own update", None, numbers[row.path])) for row in rows}
    # A layer that is never called may still have its weights used by its parent.
    unseen = {
        row.path: trained(numbers[row.path]) * bool(row.backward or not row.forward)
        if not own[row.path]
        else 0
        for row in rows
    }
    rest, whole = timings.get(UNASSIGNED_UPDATES), sum(unseen.values()) + trained(None)
    children, within = children_of(rows), dict[str, int]()
    for row in reversed(rows):
        within[row.path] = unseen[row.path] + sum(within[x.path] for x in children[row.path])

    def plus_share(measured: Timing | None, size: int) -> Timing | None:
        return _sum(measured, rest, size / whole) if rest and size else measured

    return [
        replace(
            row,
            optimizer=plus_share(
                timings.get(Figure("update", None, numbers[row.path])), within[row.path]
            ),
            _optimizer_self=plus_share(own[row.path], unseen[row.path]),
        )
        for row in rows
    ]


def _sum(measured: Timing | None, rest: Timing, share: float) -> Timing:
    """It has no samples, as no step was measured to take so long."""
    total, mean, median, p95, least, most = (
        share * getattr(rest, name) + getattr(measured, name, 0)
        for name in ("total", "mean", "median", "p95", "min", "max")
    )
    estimated = share * rest.total + (measured._estimated if measured else 0)
    return Timing(rest.count, total, mean, median, p95, least, most, (), estimated)
