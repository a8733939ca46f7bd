"""What changed between the runs before and the runs after, and whether that is more than noise."""

from __future__ import annotations

import math
import re
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

from layerclock._analysis import conditions, groups
from layerclock._analysis.comparing_costs import compare_costs, unlike_rooflines
from layerclock._analysis.comparing_runs import Measured, compare_parts
from layerclock._analysis.costs import is_estimate
from layerclock._analysis.judging import Judge, explained
from layerclock._analysis.noise import Estimate, median_of, pooled
from layerclock._model.comparison import Change, Comparison
from layerclock._model.profile import Profile, Row, Timing
from layerclock._model.records import COMPILED, PASSES, PHASES

_LEAST_STEPS = 5
_LEAST_SHARE = 0.01  # of the step
_LEAST_SECONDS = 100e-6
_LEAST_RATIO_WITHOUT_EVIDENCE = 1.2
_SCATTER = 4  # times the typical difference between the rows' changes
_MOST_SCATTER = 1.4
_MOST_UNSTEADY = 9  # times its own length, by which Python's time may grow
_TIME_SLICE = 0.006  # a busy machine may take the core away in the same part of every step
_MOST_UPDATES = 3
_SAME_BATCH_SIZE = 1.05  # an epoch's last batch lowers the mean


class _Side:
    """The runs on one side. Its layers are those of the first."""

    def __init__(self, runs: Sequence[Profile], batch_sizes: Mapping[Profile, float]) -> None:
        self.runs, self.first = runs, runs[0]
        self._scales = [1 / batch_sizes.get(run, 1) for run in runs]
        self.scale = statistics.median(self._scales)
        self._rows = [
            {own.path: row for own, row in _paired(self.first.layers, run.layers)} for run in runs
        ]
        self.step = pooled(
            [median_of(x.step).times(k) for x, k in zip(runs, self._scales, strict=True)]
        )

    def phase(self, phase: str) -> Estimate | None:
        return self._pooled([run.phases[phase] for run in self.runs])

    def outside(self, phase: str | None) -> Estimate | None:
        return self._pooled([run._outside.get(phase) for run in self.runs])

    def row(self, row: Row, column: str) -> Estimate | None:
        return self.rows([row], column)

    def rows(self, rows: Sequence[Row], column: str) -> Estimate | None:
        """Added up."""
        return self._pooled(
            [
                groups.added((own[x.path] for x in rows if x.path in own), column, run)
                for run, own in zip(self.runs, self._rows, strict=True)
            ]
        )

    def measured(self) -> list[Measured]:
        """Empty if a run was saved without its wall time."""
        pairs = zip(self.runs, self._scales, strict=True)
        found = [Measured(x._run, median_of(x.step), scale) for x, scale in pairs if x._run]
        return found if len(found) == len(self.runs) else []

    def _pooled(self, timings: Sequence[Timing | None]) -> Estimate | None:
        pairs = zip(timings, self._scales, strict=True)
        runs = [median_of(timing).times(scale) for timing, scale in pairs if timing]
        return pooled(runs) if runs else None


def compare(all_before: Sequence[Profile], all_after: Sequence[Profile]) -> Comparison:
    kept = [conditions.unspoilt(_long_enough(runs) or runs) for runs in (all_before, all_after)]
    sizes = _batch_sizes([*kept[0], *kept[1]])
    per_sample = bool(sizes) and max(sizes.values()) > _SAME_BATCH_SIZE * min(sizes.values())
    before, after = (_Side(runs, sizes if per_sample else {}) for runs in kept)
    pairs = _paired(before.first.layers, after.first.layers)
    floor = max(
        _LEAST_SECONDS * max(before.scale, after.scale),
        _LEAST_SHARE * min(before.step.value, after.step.value),
    )
    drift, scatter = _drift(before, after, pairs, floor)
    handicaps = (
        conditions.handicap(before.runs, after.runs, drift and 1 / drift),
        conditions.handicap(after.runs, before.runs, drift),
    )
    judge = Judge(
        is_conclusive=all(map(_long_enough, kept)),
        handicaps=handicaps,
    )
    is_alike = len({run.step_kind for runs in kept for run in runs}) == 1
    measured = before.measured(), after.measured()
    least = 1.0 if all(measured) else _LEAST_RATIO_WITHOUT_EVIDENCE
    exposed = min(_TIME_SLICE * max(before.scale, after.scale), before.step.value)
    in_step = partial(judge.change, floor=floor, ratio=max(least, scatter), whole=exposed)
    # Python's own time, which `other` gauges, can double from one run to the next.
    dispatch = min(each.value if (each := side.phase("other")) else 0.0 for side in (before, after))
    in_python = partial(in_step, floor=max(floor, dispatch))

    def phase_change(phase: str, old: Estimate | None, new: Estimate | None) -> Change:
        if phase == "data" and old and new:  # that unsteadiness does not make it ten times as long
            unsteady = min(dispatch, _MOST_UNSTEADY * min(old.value, new.value))
            return in_step(phase, old, new, floor=max(floor, unsteady))
        return (in_python if phase in ("data", "other") else in_step)(phase, old, new)

    layers = tuple(_layers(pair[1].path, before, after, [pair], in_step) for pair in pairs)
    repeats = tuple(
        _layers(label, before, after, alike, in_step) for label, alike in _repeats(after, pairs)
    )
    phases: dict[str, Change] = {
        phase: phase_change(phase, *times)
        for phase in PHASES
        if any(times := (before.phase(phase), after.phase(phase)))
    }
    old_paths, new_paths = ({pair[side].path for pair in pairs} for side in (0, 1))
    added = [row for row in after.first.layers if row.path not in new_paths]
    removed = [row for row in before.first.layers if row.path not in old_paths]

    # A part that has truly changed moves the step, if by less than the step's own noise.
    real = [*layers, *repeats, *phases.values()]
    real += [in_step("", None, after.row(row, "_both")) for row in added]
    real += [in_step("", before.row(row, "_both"), None) for row in removed]
    step = explained(in_python("step", before.step, after.step, ratio=least), real)
    if not is_alike:  # only the layers are the same thing on both sides
        step, phases = _unjudged(step), {name: _unjudged(each) for name, each in phases.items()}
    changed = {path for x in (*layers, *repeats) if not x.within_noise for path in x._paths}
    is_covered = is_alike and step.verdict != "slower" and handicaps[0].is_serious
    return Comparison(
        step=step,
        phases=phases,
        layers=layers,
        added=tuple(row.path for row in added),
        removed=tuple(row.path for row in removed),
        warnings=(
            *_unlike(all_before, all_after, per_sample),
            *unlike_rooflines(before.first, after.first),
            *_unused("before", all_before, before.runs),
            *_unused("after", all_after, after.runs),
            *_on_machines(*handicaps),
        ),
        parts=compare_parts(*measured, judge, least, max(floor, dispatch))
        if all(measured) and is_alike
        else {},
        _groups=repeats,
        _updates=_updates(before, after, pairs, in_step) if is_alike else (),
        _costs=compare_costs(before.first, after.first, pairs, changed),
        _is_conclusive=judge.is_conclusive,
        _is_compiled=any(side.first.execution in COMPILED for side in (before, after)),
        _per_sample=per_sample,
        _steps_are_alike=is_alike,
        _runs=(len(before.runs), len(after.runs)),
        _machine_differs=all(measured) and any(each.is_serious for each in handicaps),
        _hidden=(1 + (step.change or 0.0)) * handicaps[0].factor - 1
        if is_covered and all(measured)
        else 0.0,
    )


def _layers(
    name: str,
    before: _Side,
    after: _Side,
    pairs: Sequence[tuple[Row, Row]],
    change: Callable[..., Change],
) -> Change:
    """That of one layer, or of several together."""
    old, new = zip(*pairs, strict=True)
    forward, backward = (
        change(name, *times) if any(times := (before.rows(old, x), after.rows(new, x))) else None
        for x in PASSES
    )
    whole = change(name, before.rows(old, "_both"), after.rows(new, "_both"))
    whole = explained(whole, [forward, backward])
    paths = tuple(row.path for row in new)
    return replace(whole, forward=forward, backward=backward, _depth=new[0].depth, _paths=paths)


def _repeats(
    after: _Side, pairs: Sequence[tuple[Row, Row]]
) -> Iterator[tuple[str, list[tuple[Row, Row]]]]:
    """The groups of a large model, each with those of its rows that both sides have."""
    paired = {new.path: (old, new) for old, new in pairs}
    for group in groups.groups_of(after.first) if groups.is_large(after.first) else ():
        if alike := [paired[row.path] for row in group.rows if row.path in paired]:
            yield (group.label if len(alike) > 1 else alike[0][1].path), alike


def _updates(
    before: _Side, after: _Side, pairs: Sequence[tuple[Row, Row]], change: Callable[..., Change]
) -> tuple[Change, ...]:
    """The optimizer's largest changes by layer. A share of a fused update would show no cause."""
    found, earlier = [], {new.path: old for old, new in pairs}
    for group in groups.groups_of(after.first):
        new = [row for row in group.rows if row.path in earlier]
        old = [earlier[row.path] for row in new]
        if not any(is_estimate(row._optimizer_self) for row in (*old, *new)):
            times = before.rows(old, "_optimizer_self"), after.rows(new, "_optimizer_self")
            found += [change(group.label, *times)] if any(times) else []
    real = (each for each in found if not each.within_noise)
    return tuple(sorted(real, key=lambda each: -abs(each._seconds))[:_MOST_UPDATES])


def _unjudged(change: Change) -> Change:
    return replace(change, verdict="noise", _is_undecided=False)


def _long_enough(runs: Sequence[Profile]) -> list[Profile]:
    return [run for run in runs if run.step.count >= _LEAST_STEPS and not run._only_warmup]


def _batch_sizes(runs: Sequence[Profile]) -> dict[Profile, float]:
    """The samples in a step, counted in the same way for all runs. Empty if that cannot be done."""
    counted = {run: run._run and run._run.batch_size for run in runs}
    first_axes = {run: next(iter(run.batch_shape or ()), None) for run in runs}
    for sizes in (counted, first_axes):
        if len(known := {run: float(size) for run, size in sizes.items() if size}) == len(sizes):
            return known
    return {}


def _paired(before: Sequence[Row], after: Sequence[Row]) -> list[tuple[Row, Row]]:
    """By path, or in order if all that differs is the numbers that Keras gives to default names."""

    def outline(rows: Sequence[Row]) -> list[tuple[str, str]]:
        return [(re.sub(r"_\d+(?=/|$)", "", row.path), row.type) for row in rows]

    old = {row.path: row for row in before}
    if old.keys() != {row.path for row in after} and outline(before) == outline(after):
        return list(zip(before, after, strict=True))
    return [(old[row.path], row) for row in after if row.path in old]


def _drift(
    before: _Side, after: _Side, pairs: Sequence[tuple[Row, Row]], floor: float
) -> tuple[float | None, float]:
    """How many times as long most parts take, and how far from that one may be by chance."""
    parts = [(before.outside(phase), after.outside(phase)) for phase in before.first._outside]
    for own in ("forward_self", "backward_self"):
        parts += [(before.row(old, own), after.row(new, own)) for old, new in pairs]
    logs = [
        math.log(new.value / old.value)
        for old, new in parts
        if old and new and min(old.value, new.value) >= floor
    ]
    if len(logs) < 3:
        return None, 1.0
    drift = statistics.median(logs)
    scatter = _SCATTER * statistics.median(abs(each - drift) for each in logs)
    return math.exp(drift), min(math.exp(scatter), _MOST_SCATTER)


def _unlike(before: Sequence[Profile], after: Sequence[Profile], per_sample: bool) -> Iterator[str]:
    facts = {
        fact.replace("_", " "): [{str(getattr(x, fact)) for x in runs} for runs in (before, after)]
        for fact in ("device", "mode", "batch_shape", "step_kind")
    }
    facts["execution"] = [
        {x.execution + " (fused)" * x.fused for x in runs} for runs in (before, after)
    ]
    facts["processor"] = [conditions.processors(runs) for runs in (before, after)]
    for name, (old, new) in facts.items():
        if old and new and len(old | new) > 1:
            effect = "That alone changes the times."
            if per_sample and name == "batch shape":
                effect = "So the times are per sample."
            if name == "step kind":
                effect = "So only the layers are judged."
            was, now = (" or ".join(sorted(each)) for each in (old, new))
            yield f"The {name} differs: {was} before, {now} after. {effect}"
    if any(run._run for run in (*before, *after)) and not all(x._run for x in (*before, *after)):
        yield (
            "A profile was saved by an older layerclock, so stalls, validation and callbacks are "
            "not compared. Record it again."
        )


def _unused(side: str, given: Sequence[Profile], kept: Sequence[Profile]) -> Iterator[str]:
    if not (long_enough := _long_enough(given)):
        if all(run._only_warmup for run in given):
            yield f"Every step {side} was warm-up. Run more steps."
        else:
            yield (
                f"With fewer than {_LEAST_STEPS} timed steps {side}, no change can be told from "
                "noise. Run more steps."
            )
        return
    for count, why in (
        (len(given) - len(long_enough), f"fewer than {_LEAST_STEPS} timed steps"),
        (len(long_enough) - len(kept), "a busier or slower machine than the others"),
    ):
        if count:
            yield f"Left out, for {why}: {count} of the {len(given)} runs {side}."


def _on_machines(before: conditions.Handicap, after: conditions.Handicap) -> Iterator[str]:
    for side, handicap in (("Before", before), ("After", after)):
        if handicap.is_notable:
            yield (
                f"{side}, {handicap.reason}. Up to {handicap.factor:.2f}× as long may be the "
                "machine's doing."
            )
