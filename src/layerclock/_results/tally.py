"""Running statistics of steps, in bounded memory."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from layerclock._results.profile import Timing
from layerclock._results.sites import EXECUTIONS, PASSES, Execution, Shape, Site
from layerclock._results.steps import Step

MAX_SAMPLES = 1024
LATEST_STEPS = 8


class Figure(NamedTuple):
    """One of the quantities that are measured in each step."""

    kind: str  # "step", "phase", "outside", "layer" (children included) or "self"
    phase: str | None = None  # None for both passes together
    layer: int | None = None


class Intervals(NamedTuple):
    """A step as arrays: from `starts[i]` to `ends[i]` the time went to `sites[i]`."""

    sites: NDArray[np.int32]
    sources: NDArray[np.int32]
    starts: NDArray[np.int64]
    ends: NDArray[np.int64]

    @classmethod
    def of(cls, step: Step) -> Intervals:
        def joined(name: str, part: slice) -> NDArray[np.int64]:
            return np.concatenate([piece[name][part] for piece in step.pieces])

        head, tail = slice(None, -1), slice(1, None)
        columns = [("site", head), ("source", head), ("time", head), ("time", tail)]
        return cls._make(joined(*column) for column in columns)


def _figures_of(site: Site) -> list[Figure]:
    figures = [Figure("step"), Figure("phase", site.phase)]
    if site.phase in PASSES:
        for phase in (site.phase, None):
            figures += [Figure("layer", phase, layer) for layer in site.layers]
            innermost = Figure("self", phase, site.layers[-1]) if site.layers else None
            figures.append(innermost or Figure("outside", phase))
    return figures


class Route:
    """How to add up a step that visits sites in a given order. Most steps of a model share one."""

    def __init__(self, intervals: Intervals, all_sites: Sequence[Site]) -> None:
        sites = [all_sites[index] for index in intervals.sites.tolist()]
        terms: dict[Figure, list[int]] = {}
        for position, site in enumerate(sites):
            for figure in _figures_of(site):
                terms.setdefault(figure, []).append(position)
        self.figures = list(terms)
        self._positions = np.concatenate(list(terms.values()))
        self._offsets = np.cumsum([0, *map(len, terms.values())])[:-1]

        self.calls = Counter(site.layers[-1] for site in sites if site.starts_call)
        self.has_backward = Figure("phase", "backward") in terms
        self.batch_shape = next((s.batch_shape for s in sites if s.batch_shape is not None), None)
        # Python brackets even a compiled step, so ask the records nearest to the layers.
        witness = max(
            range(len(sites)), key=lambda i: (bool(sites[i].layers), sites[i].phase != "other")
        )
        self.execution: Execution = EXECUTIONS[int(intervals.sources[witness])]

    def seconds(self, steps: Sequence[Intervals]) -> NDArray[np.float64]:
        """A row for each step, and a column for each of `figures`."""
        nanoseconds = np.stack([step.ends - step.starts for step in steps])
        return np.add.reduceat(nanoseconds[:, self._positions], self._offsets, axis=1) / 1e9


class Tally:
    """Exact count, total, min and max for each figure, with a uniform sample of its values."""

    def __init__(self) -> None:
        self.steps = 0
        self.calls: Counter[int] = Counter()
        self.batch_shapes: Counter[Shape | None] = Counter()
        self.latest: deque[Intervals] = deque(maxlen=LATEST_STEPS)
        self.columns: dict[Figure, int] = {}  # in order of first appearance
        self._count = np.zeros(0, np.int64)
        self._total, self._min, self._max = np.zeros(0), np.zeros(0), np.zeros(0)
        self._samples = np.zeros((0, 0))
        self._random = np.random.default_rng(0)  # never the user's generator

    def add(self, route: Route, steps: Sequence[Intervals]) -> None:
        self.steps += len(steps)
        self.calls.update({layer: calls * len(steps) for layer, calls in route.calls.items()})
        self.batch_shapes[route.batch_shape] += len(steps)
        self.latest.extend(steps)

        columns = np.array([self.columns.setdefault(f, len(self.columns)) for f in route.figures])
        self._make_room()
        seconds = route.seconds(steps)
        self._sample(columns, seconds)
        self._count[columns] += len(steps)
        self._total[columns] += seconds.sum(axis=0)
        self._min[columns] = np.minimum(self._min[columns], seconds.min(axis=0))
        self._max[columns] = np.maximum(self._max[columns], seconds.max(axis=0))

    def total(self, figure: Figure) -> float:
        return float(self._total[self.columns[figure]]) if figure in self.columns else 0.0

    def timings(self) -> dict[Hashable, Timing]:
        result: dict[Hashable, Timing] = {}
        sizes = np.minimum(self._count, MAX_SAMPLES)
        figures = list(self.columns)
        for size in np.unique(sizes).tolist():
            (columns,) = np.nonzero(sizes == size)
            samples = self._samples[:size, columns]
            medians, p95s = np.quantile(samples, [0.5, 0.95], axis=0).tolist()
            for i, column in enumerate(columns.tolist()):
                count, total = int(self._count[column]), float(self._total[column])
                result[figures[column]] = Timing(
                    count=count,
                    total=total,
                    mean=total / count,
                    median=medians[i],
                    p95=p95s[i],
                    min=float(self._min[column]),
                    max=float(self._max[column]),
                    samples=tuple(samples[:, i].tolist()),
                )
        return result

    def _make_room(self) -> None:
        if new := len(self.columns) - len(self._count):
            self._count = np.pad(self._count, (0, new))
            self._total = np.pad(self._total, (0, new))
            self._min = np.pad(self._min, (0, new), constant_values=np.inf)
            self._max = np.pad(self._max, (0, new))
        rows = len(self._samples)
        more_rows = min(2 * self.steps, MAX_SAMPLES) - rows if self.steps > rows else 0
        if new or more_rows:
            self._samples = np.pad(self._samples, ((0, more_rows), (0, new)))

    def _sample(self, columns: NDArray[np.int64], seconds: NDArray[np.float64]) -> None:
        """Reservoir sampling. One draw serves a whole step, so figures keep the same steps."""
        seen = self._count[columns] + np.arange(len(seconds))[:, None]
        draws = (self._random.random((len(seconds), 1)) * (seen + 1)).astype(np.int64)
        slots = np.where(seen < MAX_SAMPLES, seen, draws)
        step, figure = np.nonzero(slots < MAX_SAMPLES)
        self._samples[slots[step, figure], columns[figure]] = seconds[step, figure]
