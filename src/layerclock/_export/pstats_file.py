"""A profile as a call tree in the format of `pstats`: step > phase > block > layer."""

from __future__ import annotations

import marshal
import math
from typing import Any, TypeAlias

from layerclock._analysis.costs import children_of
from layerclock._export.text import printable
from layerclock._model.profile import Profile, Row
from layerclock._model.records import PASSES, REGION

_Function: TypeAlias = tuple[str, int, str]  # file, line and name


def to_pstats(profile: Profile) -> bytes:
    """Times are totals over the timed steps. Built up from own times, they add up exactly."""
    children = children_of(profile.layers)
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

    regions = [row for row in children[""] if row.type == REGION]
    top = [row for row in children[""] if row.type != REGION]
    callees: dict[str, list[_Function]] = {phase: layers(top, phase) for phase in PASSES}
    own = {phase: timing.total for phase, timing in profile._outside.items()}
    parts: list[_Function] = []
    for phase in PASSES:
        # Regions outside the model may lie in any phase, and then hang from the step itself.
        added, timing = layers(regions, phase), profile.phases[phase]
        needed = own.get(phase, 0.0) + sum(stats[each][3] for each in callees[phase] + added)
        lie_within = timing is not None and math.isclose(needed, timing.total)
        (callees[phase] if lie_within else parts).extend(added)
    for name, timing in profile.phases.items():
        if timing:
            function = _named("phase", name)
            parts.append(add(function, timing.count, own.get(name, 0.0), callees.get(name, [])))
    add(_named(profile.mode, "step"), profile.step.count, 0.0, parts)
    return marshal.dumps(stats)


def _named(kind: str, name: str) -> _Function:
    """snakeviz puts names into a page's script as they are."""
    return kind, 0, printable(name).replace("<", "\\x3c")
