"""Find the lasting changes in a run, and the rows or phases that they lie in."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias, cast

import numpy as np

from layerclock._analysis.change_points import ChangePoint, Series, change_points
from layerclock._analysis.kinds import Kind
from layerclock._analysis.totals import Figure
from layerclock._model.records import PASSES, Phase
from layerclock._model.run import OUTSIDE_STEP, WHOLE_STEP, Part, Shift

_LEAST_CHANGE = math.log(1.12)
_LEAST_CHANGE_OF_ALL = math.log(1.18)  # a machine's own speed wanders
_LEAST_SHARE = 0.003  # of the step
_LEAST_SECONDS = 20e-6
_SHORTEST_STEPS, _SHORTEST_SHARE = 10, 0.05  # of a level that lasts
_GAUGES, _LEAST_GAUGE_SHARE = 15, 0.02


class Place(NamedTuple):
    """A timed row."""

    path: str
    parent: int | None


Places: TypeAlias = Mapping[int | None, Place]  # by the number of the layer


def name_of(figure: Figure, places: Places) -> tuple[str, Phase]:
    """The path and phase that users see for a row's own pass, a phase, or a part of a gap."""
    if figure.kind == "gap":
        return OUTSIDE_STEP[cast(Part, figure.phase)], "other"
    phase = cast(Phase, figure.phase)
    return places[figure.layer].path if figure.layer in places else phase, phase


def shifts_in(kind: Kind, places: Places) -> Iterator[Shift]:
    """Look at the rows first, then at their parents, the passes and the step, for what is left."""
    firsts, seconds = kind.history.means()
    shortest = math.ceil(max(_SHORTEST_STEPS / kind.history.width, _SHORTEST_SHARE * len(firsts)))
    if len(firsts) < 2 * shortest:
        return
    figures = list(kind.columns)
    search = _Search(seconds, figures, shortest)
    for (path, phase), columns in _groups(figures, places):
        for point in search.changes_in(columns):
            if path == WHOLE_STEP:
                moved = [abs(point.size(each)) for each in seconds.T]
                phase = name_of(figures[moved.index(max(moved))], places)[1]
            levels = point.levels(seconds[:, columns].sum(axis=1))
            yield Shift(path, phase, int(firsts[point.at]), *levels)


def _groups(
    figures: Sequence[Figure], places: Places
) -> Iterator[tuple[tuple[str, Phase], list[int]]]:
    parents: dict[tuple[str, Phase], list[int]] = {}
    for column, figure in enumerate(figures):
        name = name_of(figure, places)
        yield name, [column]
        layer = figure.layer
        while layer in places:
            parents.setdefault((places[layer].path, name[1]), []).append(column)
            layer = places[layer].parent
    deepest_first = sorted(parents.items(), key=lambda item: len(item[1]))
    yield from (item for item in deepest_first if len(item[1]) > 1)
    for phase in PASSES:
        if len(columns := [i for i, each in enumerate(figures) if each.phase == phase]) > 1:
            yield (phase, phase), columns
    yield (WHOLE_STEP, "other"), list(range(len(figures)))


class _Search:
    def __init__(self, seconds: Series, figures: Sequence[Figure], shortest: int) -> None:
        self._seconds, self._figures, self._shortest = seconds.copy(), figures, shortest
        self._usual = np.median(seconds, axis=0)
        step = float(np.median(seconds.sum(axis=1)))
        self._least = max(_LEAST_SHARE * step, _LEAST_SECONDS)
        largest = np.argsort(-self._usual)[:_GAUGES].tolist()
        self._gauges = {
            column: self._logs(seconds[:, column]) - self._logs(self._usual[column])
            for column in largest
            if self._usual[column] > _LEAST_GAUGE_SHARE * step
        }
        blocks = np.array_split(seconds, len(seconds) // max(shortest // 2, 1))
        self._levels = np.array([np.median(block, axis=0) for block in blocks])

    def changes_in(self, columns: list[int]) -> list[ChangePoint]:
        """Those that the columns make together. Each change is found once."""
        levels = self._levels[:, columns].sum(axis=1)
        if np.ptp(levels) < max(self._least, _LEAST_CHANGE * levels.min()):
            return []
        seconds = self._seconds[:, columns].sum(axis=1)
        is_all = len(columns) == len(self._figures)
        points = [
            point
            for point in self._candidates(self._logs(seconds), columns, is_all)
            if abs(point.size(seconds)) >= self._least
        ]
        if points:
            self._seconds[:, columns] = self._levels[:, columns] = self._usual[columns]
        return points

    def _candidates(self, logs: Series, columns: list[int], is_all: bool) -> list[ChangePoint]:
        """A row must shift both in seconds and against the others, which gauge the load."""
        layers = {self._figures[column].layer for column in columns} - {None}
        gauges = [
            gauge
            for column, gauge in self._gauges.items()
            if column not in columns and self._figures[column].layer not in layers
        ]
        if not gauges:
            return change_points(
                logs, self._shortest, _LEAST_CHANGE_OF_ALL if is_all else _LEAST_CHANGE
            )
        relative = logs - np.median(gauges, axis=0)
        points: list[ChangePoint] = []
        for series, other in ((relative, logs), (logs, relative)):
            for found in change_points(series, self._shortest, _LEAST_CHANGE):
                if any(abs(found.at - each.at) < self._shortest for each in points):
                    continue
                point = found.between(points)
                size = point.size(series)
                agrees = point.size(other) * np.sign(size) >= 0.8 * _LEAST_CHANGE
                stands_out = abs(point.size(relative)) >= abs(point.size(logs)) / 2
                points += [point] if abs(size) >= _LEAST_CHANGE and agrees and stands_out else []
        return [point.between(points) for point in points]

    def _logs(self, seconds: Series) -> Series:
        return np.log(np.maximum(seconds, self._least / 10))
