"""What a chart of the run over time shows, be it drawn by matplotlib or on the page."""

from __future__ import annotations

from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from layerclock._export.text import unit_for
from layerclock._model.profile import Profile
from layerclock._model.run import Shift, Stall

COLOURS = {
    "data": "#2f9e78",
    "forward": "#2f7ed8",
    "loss": "#c2568f",
    "backward": "#e07424",
    "reduce": "#b8940f",
    "optimizer": "#8264d0",
    "metrics": "#2099ab",
    "other": "#8a939e",
    "between steps": "#c3c9d0",
    "callbacks": "#6f9a2e",
    "garbage collection": "#a0522d",
}
_LEAST_POINTS = 3
_MOST_SHIFTS, _MOST_STALLS = 5, 30


class Band(NamedTuple):
    name: str
    low: NDArray[np.float64]
    high: NDArray[np.float64]


class OverTime(NamedTuple):
    """Stacked phases. Each level holds from one of `edges` to the next."""

    edges: list[int]  # step numbers
    bands: list[Band]  # in `unit`
    unit: str
    top: float  # of the axis. A stall may reach beyond, or it would flatten all the rest.
    shifts: tuple[Shift, ...]
    stalls: tuple[Stall, ...]


def over_time(profile: Profile) -> OverTime | None:
    run = profile._run
    curves = [x for x in run.curves if len(x.seconds) == len(run.curve_steps)] if run else []
    if not run or not curves or len(run.curve_steps) < _LEAST_POINTS:
        return None
    levels = np.cumsum([np.zeros(len(run.curve_steps)), *(each.seconds for each in curves)], axis=0)
    top = 1.1 * min(float(levels[-1].max()), 2 * float(np.quantile(levels[-1], 0.9))) or 1e-6
    unit_name, unit = unit_for(top)
    bands = [
        Band(curve.name, low / unit, high / unit)
        for curve, (low, high) in zip(curves, pairwise(levels), strict=True)
    ]
    edges = [*run.curve_steps, max(run.steps, max(run.curve_steps) + 1)]
    shifts, stalls = profile.shifts[:_MOST_SHIFTS], profile.stalls[:_MOST_STALLS]
    return OverTime(edges, bands, unit_name, top / unit, shifts, stalls)
