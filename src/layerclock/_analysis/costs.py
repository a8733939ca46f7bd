"""The figures that tables, pages and charts derive from a profile's rows."""

from __future__ import annotations

import statistics
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from layerclock._model.profile import COLUMNS, Profile, Row, Timing

_MOST_ESTIMATED = 0.05  # of a figure that still counts as measured


class Cost(NamedTuple):
    """`median` is of the steps in which it ran, and `weight` is the total of all."""

    median: float
    weight: float
    estimated: float = 0.0  # of `weight`

    @property
    def is_estimate(self) -> bool:
        return self.estimated > _MOST_ESTIMATED * self.weight

    @classmethod
    def of(cls, timing: Timing | None) -> Cost | None:
        return cls(timing.median, timing.total, timing._estimated) if timing else None

    @classmethod
    def sum(cls, costs: Iterable[Cost | None]) -> Cost | None:
        present = [cost for cost in costs if cost]
        return cls(*map(sum, zip(*present, strict=True))) if present else None


def is_estimate(timing: Timing | None) -> bool:
    return bool((cost := Cost.of(timing)) and cost.is_estimate)


def share(weight: float, profile: Profile) -> float:
    return weight / (profile.step.total or 1)


def p99(timing: Timing) -> float:
    """By the same rule as `Timing.p95`. It needs two samples."""
    return statistics.quantiles(timing.samples, n=100, method="inclusive")[-1]


def half_iqr(timing: Timing | None) -> float | None:
    """Half the interquartile range, in seconds."""
    if timing is None or len(timing.samples) < 4:
        return None
    low, _, high = statistics.quantiles(timing.samples, method="inclusive")
    return (high - low) / 2


def spread(timing: Timing | None) -> float | None:
    """Half the interquartile range over the median."""
    seconds = half_iqr(timing)
    return seconds / timing.median if timing and timing.median and seconds is not None else None


def children_of(rows: Sequence[Row]) -> dict[str, list[Row]]:
    """Rows by the path of their nearest ancestor among `rows`; "" for those with none."""
    children: dict[str, list[Row]] = {"": []}
    above: list[Row] = []
    for row in rows:  # parents come first. A name may hold a "/", so the path alone cannot tell.
        while above and not (
            above[-1].depth < row.depth and row.path.startswith(f"{above[-1].path}/")
        ):
            above.pop()
        children[above[-1].path if above else ""].append(row)
        children[row.path] = []
        above.append(row)
    return children


def with_descendants(rows: Sequence[Row], path: str) -> set[str]:
    children, paths = children_of(rows), [path]
    for each in paths:
        paths += (row.path for row in children[each])
    return set(paths)


def counts_in(profile: Profile) -> list[str]:
    """The names of the counts, such as `bootstraps`, that this profile has."""
    return list(dict.fromkeys(name for each in (profile, *profile) for name in counts_of(each)))


def counts_of(whole: Any, besides: Sequence[Row] = ()) -> dict[str, int]:
    """Those of a row or a profile, without the part that lies in some rows."""
    found = {name: getattr(whole, name, None) for name, each in COLUMNS.items() if each.heading}
    return {
        name: count - sum(getattr(row, name) or 0 for row in besides)
        for name, count in found.items()
        if count is not None
    }


def samples_per_second(profile: Profile) -> float | None:
    """Over the whole run, and of all replicas together."""
    sizes = [each._run.batch_size if each._run else None for each in profile.replicas]
    if not (profile._run and profile._run.seconds and all(sizes)):
        return None
    return sum(filter(None, sizes)) * profile._run.steps / profile._run.seconds


def whole_percents(amounts: Sequence[float]) -> list[int]:
    """Shares that add up to 100. Those that rounding down hurts most are rounded up."""
    exact = [100 * each / (sum(amounts) or 1) for each in amounts]
    ups = sorted(range(len(exact)), key=lambda i: -(exact[i] % 1))
    missing = round(sum(exact)) - sum(map(int, exact))
    return [int(each) + (i in ups[:missing]) for i, each in enumerate(exact)]
