"""What changed between two profiles, and whether that is more than noise."""

from __future__ import annotations

import re
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import replace

from layerclock._model.comparison import Change, Comparison, Verdict
from layerclock._model.profile import Profile, Row, Timing

# Two runs differ by more than the steps of one run do. A change must clear all of these.
_LEAST_STEPS = 5
_LEAST_RATIO = 1.2
_LEAST_SHARE = 0.02  # of the step
_LEAST_SECONDS = 100e-6
# A busy machine slows every part alike. Up to this factor, that is taken out.
_MOST_DRIFT = 1.5
_DRIFT_WORTH_A_WARNING = 1.1


def compare(before: Profile, after: Profile) -> Comparison:
    pairs = _paired(before.layers, after.layers)
    judge = _Judge(before, after, pairs)
    layers = tuple(judge.layer(old, new) for old, new in pairs)
    phases = {
        phase: judge.change(phase, timing, after.phases[phase], phase in ("data", "other"))
        for phase, timing in before.phases.items()
        if timing or after.phases[phase]
    }
    old_paths, new_paths = ({pair[side].path for pair in pairs} for side in (0, 1))
    added = [row for row in after.layers if row.path not in new_paths]
    removed = [row for row in before.layers if row.path not in old_paths]

    # A part that has truly changed moves the step, if by less than the step's own noise.
    real = [*layers, *phases.values(), *(judge.change("", None, row._both) for row in added)]
    real += [judge.change("", row._both, None) for row in removed]
    return Comparison(
        step=_explained(judge.change("step", before.step, after.step, in_python=True), real),
        phases=phases,
        layers=layers,
        added=tuple(row.path for row in added),
        removed=tuple(row.path for row in removed),
        warnings=tuple(_warnings(before, after, judge.drift)),
        _is_conclusive=judge.enough,
    )


def _paired(before: Sequence[Row], after: Sequence[Row]) -> list[tuple[Row, Row]]:
    """By path, or in order if all that differs is the numbers that Keras gives to default names."""

    def outline(rows: Sequence[Row]) -> list[tuple[str, str]]:
        return [(re.sub(r"_\d+(?=/|$)", "", row.path), row.type) for row in rows]

    old = {row.path: row for row in before}
    if old.keys() != {row.path for row in after} and outline(before) == outline(after):
        return list(zip(before, after, strict=True))
    return [(old[row.path], row) for row in after if row.path in old]


class _Judge:
    def __init__(self, before: Profile, after: Profile, pairs: Sequence[tuple[Row, Row]]) -> None:
        self._floor = max(_LEAST_SECONDS, _LEAST_SHARE * min(before.step.median, after.step.median))
        self.enough = all(
            p.step.count >= _LEAST_STEPS and not p._only_warmup for p in (before, after)
        )
        self._dispatch = min(
            each.median if (each := p.phases.other) else 0 for p in (before, after)
        )
        parts = [(timing, after._outside.get(phase)) for phase, timing in before._outside.items()]
        parts += [(old._both_self, new._both_self) for old, new in pairs]  # type: ignore[misc]
        ratios = [new.median / old.median for old, new in parts if old and new and old.median]
        self.drift = statistics.median(ratios) if len(ratios) > 2 else 1.0

    def layer(self, old: Row, new: Row) -> Change:
        forward, backward = (
            self.change(new.path, *timings) if any(timings) else None
            for timings in ((old.forward, new.forward), (old.backward, new.backward))
        )
        whole = _explained(self.change(new.path, old._both, new._both), [forward, backward])
        return replace(whole, forward=forward, backward=backward, _depth=new.depth)

    def change(
        self, name: str, old: Timing | None, new: Timing | None, in_python: bool = False
    ) -> Change:
        """Python's own time, which `other` gauges, can double from one run to the next."""
        floor = max(self._floor, self._dispatch if in_python else 0)
        drift = min(max(self.drift, 1 / _MOST_DRIFT), _MOST_DRIFT)
        verdict: Verdict = "noise"
        if self._is_above(new, old, drift, floor):
            verdict = "slower"
        elif self._is_above(old, new, 1 / drift, floor):
            verdict = "faster"
        return Change(name, old.median if old else None, new.median if new else None, verdict)

    def _is_above(
        self, high: Timing | None, low: Timing | None, drift: float, floor: float
    ) -> bool:
        """Beyond the floors, nine in ten of its steps must be above nine in ten of the other's."""
        if high is None or not self.enough:
            return False
        drift = max(drift, 1.0)
        base = low.median * drift if low else 0.0
        if high.median < max(_LEAST_RATIO * base, base + floor):
            return False
        return low is None or _deciles(high)[0] > min(_deciles(low)[-1] * drift, 2 * base)


def _deciles(timing: Timing) -> list[float]:
    if len(timing.samples) < 2:
        return [timing.median]
    return statistics.quantiles(timing.samples, n=10, method="inclusive")


def _explained(whole: Change, parts: Sequence[Change | None]) -> Change:
    """`whole`, with the verdict of a part that makes up most of its change."""
    moved = whole._seconds
    for part in parts if whole.within_noise and moved else ():
        if part and not part.within_noise and 0.5 < part._seconds / moved < 2:
            return replace(whole, verdict=part.verdict)
    return whole


def _warnings(before: Profile, after: Profile, drift: float) -> Iterator[str]:
    for fact in ("device", "mode", "execution", "batch_shape"):
        if (old := getattr(before, fact)) != (new := getattr(after, fact)):
            name = fact.replace("_", " ")
            yield f"The {name} differs: {old} before, {new} after. That alone changes the times."
    for side, profile in (("before", before), ("after", after)):
        if profile._only_warmup:
            yield f"Every step {side} was warm-up. Run more steps."
        elif profile.step.count < _LEAST_STEPS:
            yield (
                f"With fewer than {_LEAST_STEPS} timed steps {side}, no change can be told from "
                "noise. Run more steps."
            )
    if not 1 / _DRIFT_WORTH_A_WARNING <= drift <= _DRIFT_WORTH_A_WARNING:
        yield (
            f"Most parts take about {drift:.2f}× as long, as when a machine's load changes. Up to "
            f"{_MOST_DRIFT}× either way, that counts as noise."
        )
