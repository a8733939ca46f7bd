"""Decide whether a time has changed by more than noise, and more than the machine explains."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from layerclock._analysis.conditions import Handicap
from layerclock._analysis.noise import Estimate
from layerclock._model.comparison import Change, Verdict

_NOTHING = Estimate(0.0, 0.0, 0.0)


@dataclass(frozen=True)
class Judge:
    is_conclusive: bool
    handicaps: tuple[Handicap, Handicap]  # of the runs before, and of those after

    def change(
        self,
        name: str,
        old: Estimate | None,
        new: Estimate | None,
        floor: float,
        ratio: float = 1.0,
        whole: float = 0.0,
    ) -> Change:
        """A change counts if the ranges are apart, and it is `floor` seconds and `ratio` at least.

        A busy machine may put all the time that it adds to `whole` seconds in this one part.
        """
        before, after = old or _NOTHING, new or _NOTHING

        def is_above(high: Estimate, low: Estimate, handicap: Handicap) -> bool:
            added = (handicap.factor - 1) * low.high + (handicap.busy - 1) * whole
            least = max(low.value + floor + added, (low.value + added) * ratio)
            return self.is_conclusive and high.low > low.high + added and high.value >= least

        verdict: Verdict = "noise"
        if is_above(after, before, self.handicaps[1]):
            verdict = "slower"
        elif is_above(before, after, self.handicaps[0]):
            verdict = "faster"
        even = Handicap()
        is_undecided = verdict == "noise" and (
            is_above(after, before, even) or is_above(before, after, even)
        )
        change = Change(name, old and old.value, new and new.value, verdict)
        return replace(change, _is_undecided=is_undecided, _is_slight=abs(change._seconds) < floor)


def explained(whole: Change, parts: Sequence[Change | None]) -> Change:
    """`whole`, with the verdict of a part that makes up most of its change."""
    moved = whole._seconds
    for part in parts if whole.within_noise and moved else ():
        if part and not part.within_noise and 0.5 < part._seconds / moved < 2:
            return replace(whole, verdict=part.verdict, _is_undecided=False)
    return whole
