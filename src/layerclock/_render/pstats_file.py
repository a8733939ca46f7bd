"""A profile as a call tree in the format of `pstats`: step > phase > block > layer."""

from __future__ import annotations

import marshal
from typing import Any, TypeAlias

from layerclock._render.lines import families
from layerclock._render.text import printable
from layerclock._results.profile import Profile, Row
from layerclock._results.sites import PASSES, REGION

_Function: TypeAlias = tuple[str, int, str]  # file, line and name


def to_pstats(profile: Profile) -> bytes:
    """Times are totals over the timed steps. Built up from own times, they add up exactly."""
    children = families(profile.layers)
    stats: dict[_Function, Any] = {}

    def add(function: _Function, calls: int, own: float, callees: list[_Function]) -> _Function:
        stats[function] = (calls, calls, own, own + sum(stats[each][3] for each in callees), {})
        for each in callees:
            stats[each][4][function] = stats[each][:4]
        return function

    def layers(rows: list[Row], phase: str) -> list[_Function]:
        added = []
        for row in rows:
            whole, own = getattr(row, phase), getattr(row, f"{phase}_self")
            callees = layers(children[row.path], phase)
            if whole or callees:
                calls = round(whole.count * (row.calls or 1)) if whole else 1
                added.append(
                    add(_named(phase, row.path), calls, own.total if own else 0.0, callees)
                )
        return added

    # A region outside the model may lie in any phase, so it hangs from the step itself.
    regions = [row for row in children[""] if row.type == REGION]
    top = [row for row in children[""] if row.type != REGION]
    parts = [each for phase in PASSES for each in layers(regions, phase)]
    for phase, timing in profile.phases.items():
        if timing:
            outside = profile._outside.get(phase)
            callees = layers(top, phase) if phase in PASSES else []
            own = outside.total if outside else 0.0
            parts.append(add(_named("phase", phase), timing.count, own, callees))
    add(_named(profile.mode, "step"), profile.step.count, 0.0, parts)
    return marshal.dumps(stats)


def _named(kind: str, name: str) -> _Function:
    """snakeviz puts names into a page's script as they are."""
    return kind, 0, printable(name).replace("<", "\\x3c")
