"""Add a step's intervals up into figures, and steps into totals."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from layerclock._results.sites import EXECUTIONS, PASSES, Execution, Shape, Site
from layerclock._results.statistics import Statistics
from layerclock._results.steps import Step

LATEST_STEPS = 8


class Figure(NamedTuple):
    """One of the quantities that are measured in each step."""

    kind: str  # "step", "phase", "layer" (with its children), "self" or "outside" (layers)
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
    for phase in (site.layers_pass, None):
        figures += [Figure("layer", phase, layer) for layer in site.layers]
        figures += [Figure("self", phase, layer) for layer in site.layers[-1:]]
    if not site.layers:
        figures.append(Figure("outside", site.phase))
        figures += [Figure("outside")] if site.phase in PASSES else []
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
        self.ran_model = any(site.in_model for site in sites)
        self.has_backward = any(site.in_model and site.backward for site in sites)
        self.batch_shape = next((s.batch_shape for s in sites if s.batch_shape is not None), None)
        # Python brackets even a compiled step, so ask the records nearest to the layers.
        witness = max(range(len(sites)), key=lambda i: (sites[i].in_model, bool(sites[i].layers)))
        self.execution: Execution = EXECUTIONS[int(intervals.sources[witness])]

    def seconds(self, steps: Sequence[Intervals]) -> NDArray[np.float64]:
        """A row for each step, and a column for each of `figures`."""
        nanoseconds = np.stack([step.ends - step.starts for step in steps])
        return np.add.reduceat(nanoseconds[:, self._positions], self._offsets, axis=1) / 1e9


class Tally:
    """What a group of steps adds up to."""

    def __init__(self) -> None:
        self.steps = 0
        self.statistics: Statistics[Figure] = Statistics()
        self.calls: Counter[int] = Counter()
        self.batch_shapes: Counter[Shape | None] = Counter()
        self.latest: deque[Intervals] = deque(maxlen=LATEST_STEPS)

    def add(self, route: Route, steps: Sequence[Intervals], seconds: NDArray[np.float64]) -> None:
        self.statistics.add(route.figures, seconds)
        self.steps += len(steps)
        self.calls.update({layer: calls * len(steps) for layer, calls in route.calls.items()})
        self.batch_shapes[route.batch_shape] += len(steps)
        self.latest.extend(steps)
