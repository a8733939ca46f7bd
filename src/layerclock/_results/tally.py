"""Add a step's intervals up into figures, and steps into totals."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from layerclock._results.intervals import Intervals
from layerclock._results.sites import EXECUTIONS, PASSES, Execution, Shape, Site
from layerclock._results.statistics import Statistics

LATEST_STEPS = 8


class Figure(NamedTuple):
    """One of the quantities that are measured in each step."""

    kind: str  # "step", "phase", "layer" (with its children), "self", "outside" (layers) or "lead"
    phase: str | None = None  # None for both passes together
    layer: int | None = None
    host: bool = False  # the time that the host took to queue it on a GPU


LEAD = Figure("lead")  # how far the host typically was ahead of the GPU, within the model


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
        self._last_terms = np.cumsum(list(map(len, terms.values()))) - 1
        self.length = len(sites)

        streams = list(zip(sites, intervals.streams.tolist(), strict=True))
        self.streams = {stream for site, stream in streams if stream and site.in_model}
        self.gpu_layers = {layer for site, stream in streams if stream for layer in site.layers}
        self._in_model = [position for position, site in enumerate(sites) if site.in_model]
        if self.streams:
            self.figures += [*(figure._replace(host=True) for figure in terms), LEAD]

        self.calls = Counter(site.layers[-1] for site in sites if site.starts_call)
        self.ran_model = bool(self._in_model)
        self.has_backward = any(site.in_model and site.backward for site in sites)
        self.batch_shape = next((s.batch_shape for s in sites if s.batch_shape is not None), None)
        # Python brackets even a compiled step, so ask the records nearest to the layers.
        witness = max(range(len(sites)), key=lambda i: (sites[i].in_model, bool(sites[i].layers)))
        self.execution: Execution = EXECUTIONS[int(intervals.sources[witness])]

    def seconds(self, steps: Intervals) -> NDArray[np.float64]:
        """A row for each of some steps that took this route, and a column for each figure."""
        columns = [self._add_up(steps.lengths)]
        if self.streams:
            columns.append(self._add_up(steps.host_ends - steps.host_starts))
            leads = (steps.ends - steps.host_ends).reshape(-1, self.length)[:, self._in_model]
            columns.append(np.median(leads, axis=1, keepdims=True))
        return np.hstack(columns) / 1e9

    def _add_up(self, lengths: NDArray[np.int64]) -> NDArray[np.int64]:
        """As a running total is cheaper than a sum for each figure, take differences of that."""
        terms = lengths.reshape(-1, self.length).take(self._positions, axis=1)
        totals: NDArray[np.int64] = terms.cumsum(axis=1).take(self._last_terms, axis=1)
        return np.diff(totals, prepend=0)


class Routes:
    """The routes that were taken lately, since working one out takes longer than using it."""

    _KEPT = 32

    def __init__(self, sites: Sequence[Site]) -> None:
        self._sites = sites
        self._routes: dict[bytes, Route] = {}

    def of(self, steps: Intervals, bounds: Iterable[tuple[int, int]]) -> Iterator[Route]:
        """The route of each step, given where it starts and stops in `steps`."""
        turns = steps.sites.astype(np.int64) << 32 | steps.streams << 2 | steps.sources
        for start, stop in bounds:
            key = turns[start:stop].tobytes()
            if key not in self._routes:
                if len(self._routes) >= self._KEPT:
                    del self._routes[next(iter(self._routes))]
                self._routes[key] = Route(steps.part(start, stop), self._sites)
            yield self._routes[key]


class Tally:
    """What a group of steps adds up to."""

    def __init__(self) -> None:
        self.steps = 0
        self.statistics: Statistics[Figure] = Statistics()
        self.calls: Counter[int] = Counter()
        self.batch_shapes: Counter[Shape | None] = Counter()
        self.streams: set[int] = set()
        self.gpu_layers: set[int] = set()
        self.latest: deque[Intervals] = deque(maxlen=LATEST_STEPS)

    def add(self, route: Route, steps: Intervals, seconds: NDArray[np.float64]) -> None:
        count, length = len(seconds), route.length
        self.statistics.add(route.figures, seconds)
        self.steps += count
        self.calls.update({layer: calls * count for layer, calls in route.calls.items()})
        self.batch_shapes[route.batch_shape] += count
        self.streams |= route.streams
        self.gpu_layers |= route.gpu_layers
        latest = range(count)[-LATEST_STEPS:]
        self.latest.extend(steps.part(i * length, (i + 1) * length) for i in latest)
