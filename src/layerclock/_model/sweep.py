"""The immutable result of timing a layer over a grid."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from layerclock._model.display import Displayable
from layerclock._model.profile import Row
from layerclock._model.records import Shape

if TYPE_CHECKING:
    from layerclock._export.tables.sweep_table import SweepTable


@dataclass(frozen=True)
class Point:
    """It has a `row` or an `error`."""

    values: Mapping[str, Any]  # by the name of each axis
    row: Row | None
    input_shape: Shape | None  # of the first input
    noisy: bool
    error: str | None
    _facts: Mapping[str, str] = field(repr=False)  # its mode, execution and device, as it ran


@dataclass(frozen=True, repr=False, eq=False)
class Sweep(Displayable):
    """Print it, plot it, or go through its points."""

    name: str
    points: tuple[Point, ...]  # in the order of the grid
    interrupted: bool
    _axes: Mapping[str, Sequence[Any]]

    def __iter__(self) -> Iterator[Point]:
        return iter(self.points)

    def plot(
        self,
        kind: Literal["lines", "heatmap"] = "lines",
        *,
        x: str | None = None,
        part: Literal["total", "forward", "backward"] = "total",
        ax: Any = None,
    ) -> Any:
        """Draw the median time of `part` against the axis `x`. Return matplotlib's figure.

        Each combination of the other axes is a line, or a row of the heat map.
        """
        from layerclock._export.charts.sweep_chart import chart_of

        return chart_of(self, kind, x, part).plot(ax)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a .csv, .json, .png or .svg file. If that fails, an old file stays."""
        from layerclock._export.saving import save

        save(self, path)

    def to_dataframe(self) -> Any:
        """A pandas DataFrame with a row for each point, in seconds."""
        from layerclock._export.sweep_sheet import sheet_of

        return sheet_of(self).to_dataframe()

    def __rich__(self) -> SweepTable:
        from layerclock._export.tables.sweep_table import SweepTable

        return SweepTable(self)
