"""Where the slowest replica is behind the others."""

from __future__ import annotations

import statistics
from collections.abc import Iterator
from typing import TypeAlias

from rich.console import RenderableType

from layerclock._analysis.merging import busy_seconds, seconds_by_phase, slowest_of, waiting_phases
from layerclock._export.tables.printing import LayerName, new_grid
from layerclock._export.tables.prose import where
from layerclock._export.text import duration, plain
from layerclock._model.profile import Profile
from layerclock._model.records import PASSES

_LAYERS_SHOWN = 5
_LEVEL = 1.05  # replicas closer than this have no straggler worth naming


_Part: TypeAlias = tuple[str, float, float]  # its name, the slowest's median and the others'


class _Gaps:
    """The slowest replica against the others."""

    def __init__(self, profile: Profile) -> None:
        slowest = slowest_of(profile.replicas)
        others = [replica for replica in profile.replicas if replica is not slowest]
        busy, *theirs = (busy_seconds(each, profile.replicas) for each in (slowest, *others))
        usual = statistics.median(theirs)
        self.facts = f"{where(slowest)} works {duration(busy)} a step, the others {duration(usual)}"
        self.is_level = busy <= _LEVEL * usual
        self.phases, layers = (_compare(slowest, others, each) for each in (False, True))
        self.layers = sorted(layers, key=_gap, reverse=True)[:_LAYERS_SHOWN]


def describe(profile: Profile) -> Iterator[RenderableType]:
    gaps = _Gaps(profile)
    if gaps.is_level:
        yield plain(verdict(profile))
        return
    grid = new_grid(["Phase or layer"], ("Straggler", "Others", "Behind by"))
    for line in (*gaps.phases, *(layer for layer in gaps.layers if _gap(layer) > 0)):
        name, own, theirs = line
        gap = duration(_gap(line)) if _gap(line) > 0 else ""
        grid.add_row(LayerName(name), *map(plain, (duration(own), duration(theirs), gap)))
    yield grid
    yield plain("")
    yield plain(verdict(profile), "bold")


def verdict(profile: Profile) -> str:
    gaps = _Gaps(profile)
    if gaps.is_level:
        return f"The {len(profile.replicas)} replicas are level: {gaps.facts}."
    waiting = waiting_phases(profile.replicas)
    worst = max((phase for phase in gaps.phases if phase[0] not in waiting), key=_gap)
    # A pass is named by its layer if one layer makes up most of the gap.
    if worst[0] in PASSES and gaps.layers and _gap(gaps.layers[0]) > _gap(worst) / 2:
        worst = gaps.layers[0]
    return f"Straggler: {gaps.facts}. It loses most in {worst[0]}."


def _gap(line: _Part) -> float:
    return line[1] - line[2]


def _compare(slowest: Profile, others: list[Profile], layers: bool) -> list[_Part]:
    theirs = [_medians(other, layers) for other in others]
    return [
        (name, own, statistics.median(medians.get(name, 0.0) for medians in theirs))
        for name, own in _medians(slowest, layers).items()
    ]


def _medians(profile: Profile, layers: bool) -> dict[str, float]:
    if not layers:
        return seconds_by_phase(profile)
    return {
        f"{row.path} {each}": timing.median
        for row in profile.layers
        for each, timing in zip(PASSES, (row.forward_self, row.backward_self), strict=True)
        if timing
    }
