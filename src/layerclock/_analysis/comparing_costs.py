"""Whether a layer whose time has changed does other work, or does the same work better or worse."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

from layerclock._analysis.groups import groups_of
from layerclock._analysis.headroom import Account, Accounts, throughput
from layerclock._model.comparison import CostChange, CostFigures
from layerclock._model.profile import Profile, Row

_LEAST_SHARE = 0.01  # of the step's FLOPs, memory or time


def compare_costs(
    before: Profile, after: Profile, pairs: Sequence[tuple[Row, Row]], changed: Collection[str]
) -> tuple[CostChange, ...]:
    """The step first, and then the layers with a change, by that of their own time.

    `changed` has the paths of the rows whose time has changed beyond noise.
    """
    if not (before._costs and after._costs):
        return ()
    sides, earlier = (Accounts(before), Accounts(after)), {new.path: old for old, new in pairs}
    steps = [each.of_step() for each in sides]
    shares = [
        throughput(step, costs.roofline).of_peak
        for step, costs in zip(steps, (before._costs, after._costs), strict=True)
    ]

    def differs(old: Account, new: Account, figure: str) -> bool:
        least = _LEAST_SHARE * min(getattr(each, figure) for each in steps)
        return bool(abs(getattr(new, figure) - getattr(old, figure)) > least)

    found = []
    for group in groups_of(after):
        rows = [row for row in group.rows if row.path in earlier]
        old = sides[0].of([earlier[row.path] for row in rows], own=True)
        new = sides[1].of(rows, own=True)
        has_moved = differs(old, new, "seconds") and any(row.path in changed for row in rows)
        if has_moved or differs(old, new, "flops") or differs(old, new, "held"):
            name = group.label + " (own)" * bool(group.children)
            figures = (_figures(each, each.efficiency) for each in (old, new))
            found.append((abs(new.seconds - old.seconds), CostChange(name, *figures)))
    whole = CostChange("step", *map(_figures, steps, shares))
    return whole, *(change for _, change in sorted(found, key=lambda each: -each[0]))


def unlike_rooflines(before: Profile, after: Profile) -> Iterator[str]:
    old, new = (each._costs and each._costs.roofline for each in (before, after))
    if old and new and (old.peaks[0], old.bandwidths) != (new.peaks[0], new.bandwidths):
        yield "The roofline differs, so each side's efficiency is of its own limit."


def _figures(account: Account, efficiency: float | None) -> CostFigures:
    if account.uncounted or not account.works:
        return CostFigures(None, None, account.held)
    return CostFigures(account.flops, efficiency and min(efficiency, 1), account.held)
