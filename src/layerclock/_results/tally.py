"""Add a step's intervals up into figures, and steps into totals."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Sequence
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
        self._offsets = np.cumsum([0, *map(len, terms.values())])[:-1]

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

    def seconds(self, steps: Sequence[Intervals]) -> NDArray[np.float64]:
        """A row for each step, and a column for each of `figures`."""
        columns = [self._add_up([step.ends - step.starts for step in steps])]
        if self.streams:
            columns.append(self._add_up([step.host_ends - step.host_starts for step in steps]))
            leads = np.stack([step.ends - step.host_ends for step in steps])[:, self._in_model]
            columns.append(np.median(leads, axis=1, keepdims=True))
        return np.hstack(columns) / 1e9

    def _add_up(self, lengths: Sequence[NDArray[np.int64]]) -> NDArray[np.int64]:
        return np.add.reduceat(np.stack(lengths)[:, self._positions], self._offsets, axis=1)


class Routes:
    """The routes that were taken lately, since working one out takes longer than using it."""

    _KEPT = 32

    def __init__(self, sites: Sequence[Site]) -> None:
        self._sites = sites
        self._routes: dict[bytes, Route] = {}

    def of(self, intervals: Intervals) -> Route:
        key = intervals.sites.tobytes() + intervals.sources.tobytes() + intervals.streams.tobytes()
        if key not in self._routes:
            if len(self._routes) >= self._KEPT:
                del self._routes[next(iter(self._routes))]
            self._routes[key] = Route(intervals, self._sites)
        return self._routes[key]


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

    def add(self, route: Route, steps: Sequence[Intervals], seconds: NDArray[np.float64]) -> None:
        self.statistics.add(route.figures, seconds)
        self.steps += len(steps)
        self.calls.update({layer: calls * len(steps) for layer, calls in route.calls.items()})
        self.batch_shapes[route.batch_shape] += len(steps)
        self.streams |= route.streams
        self.gpu_layers |= route.gpu_layers
        self.latest.extend(steps)
