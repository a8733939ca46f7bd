"""Give each op that a profiler saw to the layer or phase between whose markers it ran."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import numpy as np

from layerclock._analysis.intervals import Intervals
from layerclock._analysis.statistics import Statistics
from layerclock._model.ops import PHASE, LayerOps, Op, PassOps
from layerclock._model.profile import Row
from layerclock._model.records import Payer, Phase


class OpRun(NamedTuple):
    """One run of one op or kernel. Times are nanoseconds on the steady clock."""

    name: str
    type: str
    start: int
    end: int
    holds: tuple[str, ...] = ()
    launched: int | None = None  # on a GPU, when the host queued it
    encloses: bool = False  # it is a loop, a branch or a call, whose parts may be listed too


_Kind: TypeAlias = tuple[str, tuple[str, ...]]  # the type, and what it holds


@dataclass
class _PassTimes:
    """One pass of one layer."""

    seconds: dict[int, Counter[_Kind]] = field(default_factory=lambda: defaultdict(Counter))
    whole: Counter[int] = field(default_factory=Counter)  # like `seconds`, by step
    names: dict[_Kind, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))

    def close(self) -> PassOps:
        statistics: Statistics[_Kind | None] = Statistics()
        for step, whole in self.whole.items():
            own = self.seconds[step]
            statistics.add([None, *own], np.array([[whole, *own.values()]]) / 1e9)
        timings = statistics.timings()
        ops = [
            Op(*kind, tuple(names), names.total() / timings[kind].count, timings[kind])
            for kind, names in self.names.items()
        ]
        shares = [self.seconds[step].total() / (whole or 1) for step, whole in self.whole.items()]
        return PassOps(
            time=timings[None],
            ops=tuple(sorted(ops, key=lambda op: op.time.median * op.time.count, reverse=True)),
            coverage=float(np.median(shares)),
        )


def assign(
    runs: Sequence[OpRun],
    steps: Iterable[Intervals],
    payers: Sequence[Payer],
    rows: Mapping[int, Row],
) -> list[LayerOps]:
    """The ops of each of `rows`, which are keyed as in `Payer.layers`, in the order given."""
    passes = _passes(runs, steps, payers, lambda payer: payer.layers[-1] if payer.layers else None)
    return [
        LayerOps(row.path, row.type, passes.get((n, False)), passes.get((n, True)), row.note)
        for n, row in rows.items()
    ]


def assign_to_phase(
    runs: Sequence[OpRun], steps: Iterable[Intervals], payers: Sequence[Payer], phase: Phase
) -> LayerOps:
    """All the ops of one phase, whichever layers they are in."""
    passes = _passes(runs, steps, payers, lambda payer: 0 if payer.phase == phase else None)
    note = None if passes else "no such phase ran in these steps"
    return LayerOps(phase, PHASE, passes.get((0, False)), passes.get((0, True)), note)


def _passes(
    runs: Sequence[OpRun],
    steps: Iterable[Intervals],
    payers: Sequence[Payer],
    key_of: Callable[[Payer], int | None],
) -> dict[tuple[int, bool], PassOps]:
    """By a payer's key, and whether the pass is backward. A payer without a key is left out."""
    runs = sorted(runs, key=_moment)
    moments = np.array(list(map(_moment, runs)), np.int64)
    pass_times: dict[tuple[int, bool], _PassTimes] = defaultdict(_PassTimes)
    for step, intervals in enumerate(steps):
        firsts = np.searchsorted(moments, intervals.host_starts).tolist()
        lasts = np.searchsorted(moments, intervals.host_ends).tolist()
        for index, payer in enumerate(payers[number] for number in intervals.payers.tolist()):
            if (key := key_of(payer)) is None:
                continue
            times = pass_times[key, payer.backward]
            times.whole[step] += int(intervals.lengths[index])
            bounds = int(intervals.host_starts[index]), int(intervals.host_ends[index])
            inside = _within(runs[firsts[index] : lasts[index]], *bounds)
            for run, nanoseconds in zip(inside, _apportion(inside), strict=True):
                times.seconds[step][run.type, run.holds] += nanoseconds
                times.names[run.type, run.holds][run.name] += 1
    return {key: times.close() for key, times in pass_times.items()}


def _moment(run: OpRun) -> int:
    """Its middle, since the profiler's clock and the markers' agree only to a microsecond."""
    return (run.start + run.end) // 2 if run.launched is None else run.launched


def _within(runs: Sequence[OpRun], start: int, end: int) -> list[OpRun]:
    """Cut the host's runs to an interval. A loop that holds the markers themselves is left out."""
    return [
        run._replace(start=max(run.start, start), end=min(run.end, end))
        if run.launched is None
        else run
        for run in runs
        if not (run.encloses and (run.start < start or run.end > end))
    ]


def _apportion(runs: Sequence[OpRun]) -> list[int]:
    """Runs that overlap share those moments. A loop gets only those in which no part of it runs."""
    starts = [(run.start, False, index) for index, run in enumerate(runs)]
    ends = [(run.end, True, index) for index, run in enumerate(runs)]
    shares = [0] * len(runs)
    active: dict[int, None] = {}  # in the order in which they started
    previous = 0
    for time, is_end, index in sorted(starts + ends):
        payers = [i for i in active if not runs[i].encloses] or list(active)[-1:]
        for payer in payers:
            shares[payer] += (time - previous) // len(payers)
        previous = time
        if is_end:
            del active[index]
        else:
            active[index] = None
    return shares
