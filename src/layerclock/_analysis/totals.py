"""Add a step's intervals up into figures, and steps into totals."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from layerclock._analysis.intervals import Intervals
from layerclock._analysis.shared_kernels import neighbours
from layerclock._analysis.statistics import Statistics
from layerclock._model.profile import Timing
from layerclock._model.records import EXECUTIONS, PASSES, Execution, Payer, Shape

LATEST_STEPS = 8


class Figure(NamedTuple):
    """One of the quantities that are measured in each step."""

    kind: str  # "step", "phase", "layer" (with children), "self", "outside" (layers), or as below.
    # "update" and "own update" are the optimizer's time for a layer, which is also "outside".
    phase: str | None = None  # None for both passes together
    layer: int | None = None
    host: bool = False  # the time that the host took to queue it on a GPU


LEAD = Figure("lead")  # how far the host typically was ahead of the GPU, within the model
UNOWNED = Figure("unowned")  # the kernels that have no sure owner
UNASSIGNED_UPDATES = Figure("update")  # the optimizer's time for no layer in particular


@lru_cache(maxsize=2**14)
def _figures_of(payer: Payer) -> list[Figure]:
    figures = [Figure("step"), Figure("phase", payer.phase)]
    for phase in (payer.layers_pass, None):
        figures += [Figure("layer", phase, layer) for layer in payer.layers]
        figures += [Figure("self", phase, layer) for layer in payer.layers[-1:]]
    if not payer.layers:
        figures.append(Figure("outside", payer.phase))
        figures += [Figure("outside")] if payer.phase in PASSES else []
    if payer.phase == "optimizer":
        figures += [Figure("update", None, layer) for layer in payer.updates or [None]]
        figures += [Figure("own update", None, layer) for layer in payer.updates[-1:]]
    return [*figures, UNOWNED] if payer.fusion and payer.fusion.unowned else figures


def _estimates_of(payer: Payer) -> Counter[Figure]:
    """The figures that this payer's kernel makes uncertain, each by what part of its time."""
    estimates: Counter[Figure] = Counter()
    if payer.fusion:
        own = set(_figures_of(payer))
        for sharer in payer.fusion.sharers:
            estimates |= Counter(own.difference(_figures_of(sharer) if sharer else ()))
        for passenger, share in payer.fusion.passengers:
            estimates.update(dict.fromkeys(set(_figures_of(passenger)) - own, share))
    return estimates


def _batch_size(payers: Sequence[Payer], repeats: Sequence[int], shape: Shape | None) -> int | None:
    """The first axis of the model's input, summed over its calls in a step."""
    sizes = [
        (payer.batch_shape[0] or 0) * count
        for payer, count in zip(payers, repeats, strict=True)
        if payer.batch_shape and payer.in_model and not payer.backward
    ]
    return sum(sizes) or (shape[0] if shape else None)


class StepPattern:
    """How to add up a step whose payers come in a given order. Most steps of a model share one."""

    def __init__(self, intervals: Intervals, all_payers: Sequence[Payer]) -> None:
        payers = [all_payers[index] for index in intervals.payers.tolist()]
        terms: dict[Figure, list[int]] = {}
        for position, payer in enumerate(payers):
            for figure in _figures_of(payer):
                terms.setdefault(figure, []).append(position)
        self.figures = list(terms)
        self._positions = np.concatenate(list(terms.values()))
        self._last_terms = np.cumsum(list(map(len, terms.values()))) - 1
        self.length = len(payers)

        streams = list(zip(payers, intervals.streams.tolist(), strict=True))
        self.streams = {stream for payer, stream in streams if stream and payer.in_model}
        self.gpu_layers = {layer for payer, stream in streams if stream for layer in payer.layers}
        self._in_model = [position for position, payer in enumerate(payers) if payer.in_model]
        if self.streams:
            self.figures += [*(figure._replace(host=True) for figure in terms), LEAD]

        self.layers = {layer for payer in payers for layer in payer.layers}
        self.calls: Counter[int] = Counter()
        for payer, repeats in zip(payers, intervals.repeats.tolist(), strict=True):
            if payer.starts_call:
                self.calls[payer.layers[-1]] += repeats
        self.ran_model = bool(self._in_model)
        self.has_backward = any(payer.in_model and payer.backward for payer in payers)
        self.batch_shape = next((s.batch_shape for s in payers if s.batch_shape is not None), None)
        self.batch_size = _batch_size(payers, intervals.repeats.tolist(), self.batch_shape)
        # The figures that do not overlap, and add up to the step.
        self.own = {f: i for i, f in enumerate(terms) if f.phase and f.kind in ("self", "outside")}
        self.phases = {f.phase: i for i, f in enumerate(terms) if f.kind == "phase"}
        self.trained = {layer for payer in payers if payer.backward for layer in payer.layers}
        self.frozen = self.layers - self.trained if self.has_backward else set()
        self.fused = any(payer.fusion and not payer.fusion.apart for payer in payers)
        self.neighbours = neighbours(payers)
        self._estimates = [
            (position, figure, part)
            for position, payer in enumerate(payers)
            for figure, part in _estimates_of(payer).items()
        ]
        # Python brackets even a compiled step, so ask the records nearest to the layers.
        # Under torch.compile, some layers may be compiled and others not.
        executions = [EXECUTIONS[each] for each in intervals.executions.tolist()]
        witness = max(
            range(len(payers)),
            key=lambda i: (executions[i] == "inductor", payers[i].in_model, bool(payers[i].layers)),
        )
        self.execution: Execution = executions[witness]

    def seconds(self, steps: Intervals) -> NDArray[np.float64]:
        """A row for each of some steps of this pattern, and a column for each figure."""
        columns = [self._add_up(steps.lengths)]
        if self.streams:
            columns.append(self._add_up(steps.host_lengths))
            leads = (steps.ends - steps.host_ends).reshape(-1, self.length)[:, self._in_model]
            columns.append(np.median(leads, axis=1, keepdims=True))
        return np.hstack(columns) / 1e9

    def estimated(self, lengths: NDArray[np.int64]) -> dict[Figure, float]:
        """The seconds of each figure that rest on shared kernels, given each payer's time."""
        seconds, totals = (lengths / 1e9).tolist(), dict[Figure, float]()
        for position, figure, part in self._estimates:
            totals[figure] = totals.get(figure, 0) + part * seconds[position]
        return totals

    def _add_up(self, lengths: NDArray[np.int64]) -> NDArray[np.int64]:
        """As a running total is cheaper than a sum for each figure, take differences of that."""
        terms = lengths.reshape(-1, self.length).take(self._positions, axis=1)
        totals: NDArray[np.int64] = terms.cumsum(axis=1).take(self._last_terms, axis=1)
        return np.diff(totals, prepend=0)


class StepPatterns:
    """The patterns of recent steps, since working one out takes longer than using it."""

    _KEPT = 32

    def __init__(self, payers: Sequence[Payer]) -> None:
        self._payers = payers
        self._patterns: dict[bytes, StepPattern] = {}

    def of(self, steps: Intervals, bounds: Iterable[tuple[int, int]]) -> Iterator[StepPattern]:
        """The pattern of each step, given where it starts and stops in `steps`."""
        keys = np.column_stack([steps.payers, steps.streams, steps.executions, steps.repeats])
        for start, stop in bounds:
            key = keys[start:stop].tobytes()
            if key not in self._patterns:
                if len(self._patterns) >= self._KEPT:
                    del self._patterns[next(iter(self._patterns))]
                self._patterns[key] = StepPattern(steps.part(start, stop), self._payers)
            yield self._patterns[key]


class Totals:
    """What a group of steps adds up to."""

    def __init__(self) -> None:
        self.steps = 0
        self.statistics: Statistics[Figure] = Statistics()
        self.calls: Counter[int] = Counter()
        self.batch_shapes: Counter[Shape | None] = Counter()
        self.streams: set[int] = set()
        self.gpu_layers: set[int] = set()
        self.first_seen: dict[int, int] = {}  # when the first step with each layer ended
        self.latest: deque[Intervals] = deque(maxlen=LATEST_STEPS)
        self.fused_steps = 0
        self.neighbours: dict[int, set[int]] = {}
        self._estimated: Counter[Figure] = Counter()

    def add(self, pattern: StepPattern, steps: Intervals, seconds: NDArray[np.float64]) -> None:
        count, length = len(seconds), pattern.length
        self.statistics.add(pattern.figures, seconds)
        self.steps += count
        self.calls.update({layer: calls * count for layer, calls in pattern.calls.items()})
        self.batch_shapes[pattern.batch_shape] += count
        self.streams |= pattern.streams
        self.gpu_layers |= pattern.gpu_layers
        if pattern.fused:
            self.fused_steps += count
            self._estimated.update(pattern.estimated(steps.lengths.reshape(-1, length).sum(axis=0)))
            for layer, others in pattern.neighbours.items():
                self.neighbours.setdefault(layer, set()).update(others)
        new = pattern.layers - self.first_seen.keys()
        self.first_seen |= dict.fromkeys(new, int(steps.host_ends[:length].max()))
        latest = range(count)[-LATEST_STEPS:]
        self.latest.extend(steps.part(i * length, (i + 1) * length) for i in latest)

    def timings(self) -> dict[Figure, Timing]:
        return {
            figure: replace(timing, _estimated=float(self._estimated[figure]))
            for figure, timing in self.statistics.timings().items()
        }

    def add_as_first(self, pattern: StepPattern, step: Intervals) -> None:
        later = list(self.latest)
        self.add(pattern, step, pattern.seconds(step))
        self.latest = deque([step, *later], maxlen=LATEST_STEPS)
