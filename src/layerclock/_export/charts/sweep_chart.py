"""A sweep as lines or as a heat map."""

from __future__ import annotations

from functools import partial
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from layerclock._errors import LayerclockError, UnknownNameError
from layerclock._export.charts import drawing
from layerclock._export.tables.lines import SORTS
from layerclock._export.tables.sweep_table import label, seconds_of, title, unit_of
from layerclock._model.sweep import Sweep

_MOST_NUMBERED_CELLS = 150


class _Matrix(NamedTuple):
    """A column for each value of one axis, and a row for each combination of the others."""

    x: str
    columns: list[Any]
    others: str
    rows: list[str]
    times: NDArray[np.float64]  # NaN where there is no figure
    noisy: NDArray[np.bool_]
    quantity: str


def chart_of(
    sweep: Sweep, kind: str = "lines", x: str | None = None, part: str = "total"
) -> drawing.Chart:
    if kind not in ("lines", "heatmap"):
        raise ValueError(f"kind must be 'lines' or 'heatmap', not {kind!r}.")
    return drawing.Chart((6.4, 4.4), partial(_draw, sweep, _matrix(sweep, x, part), kind))


def _matrix(sweep: Sweep, x: str | None, part: str) -> _Matrix:
    if part not in SORTS:
        raise ValueError(f"part must be 'total', 'forward' or 'backward', not {part!r}.")
    x = x or max(sweep._axes, key=lambda name: len(sweep._axes[name]))
    if x not in sweep._axes:
        raise UnknownNameError(f"The sweep has no axis {x!r}. It has {', '.join(sweep._axes)}.")
    others = [name for name in sweep._axes if name != x]
    columns = list({label(value): value for value in sweep._axes[x]}.values())
    if all(isinstance(value, Real) for value in columns):
        columns.sort()
    names = [", ".join(label(point.values[name]) for name in others) for point in sweep]
    rows = list(dict.fromkeys(names))
    times = np.full((len(rows), len(columns)), np.nan)
    noisy = np.zeros(times.shape, bool)
    for point, name in zip(sweep, names, strict=True):
        cell = rows.index(name), list(map(label, columns)).index(label(point.values[x]))
        times[cell], noisy[cell] = seconds_of(point, part) or np.nan, point.noisy
    if np.isnan(times).all():
        raise LayerclockError(f"No point has a {part} time to draw. Print the sweep to see why.")
    unit_name, unit = unit_of(sweep)
    has_backward = any(seconds_of(point, "backward") for point in sweep)
    passes = part if part != "total" else "forward + backward" if has_backward else "forward"
    return _Matrix(
        x, columns, ", ".join(others), rows, times / unit, noisy, f"{passes}, {unit_name}"
    )


def _draw(sweep: Sweep, matrix: _Matrix, kind: str, ax: Any, as_text: bool) -> None:
    texts = [title(sweep), matrix.x, matrix.others, *matrix.rows, *map(label, matrix.columns)]
    (heading, x, others, *labels), style = drawing.lettering(texts, as_text)
    rows, columns = labels[: len(matrix.rows)], labels[len(matrix.rows) :]
    ax.set_title(heading, fontsize=9, **style)
    ax.set_xlabel(x, **style)
    if kind == "heatmap":
        _heat_map(matrix, ax)
        ax.set_xticks(range(len(columns)), columns, **style)
        ax.set_yticks(range(len(rows)), rows, **style)
        ax.set_ylabel(others, **style)
        return
    lines = _lines(matrix, ax, columns, style)
    if others:
        legend = ax.legend(lines, rows, title=others, frameon=False, fontsize=9)
        for text in (*legend.get_texts(), legend.get_title()):
            text.set(**style)


def _lines(matrix: _Matrix, ax: Any, columns: list[str], style: dict[str, Any]) -> list[Any]:
    """A hollow dot is a noisy point."""
    is_numeric = all(isinstance(v, Real) and not isinstance(v, bool) for v in matrix.columns)
    places = np.array(matrix.columns if is_numeric else range(len(columns)))
    lines = []
    for times, noisy in zip(matrix.times, matrix.noisy, strict=True):
        lines += ax.plot(places, times, marker="o", markersize=5)
        ax.plot(places[noisy], times[noisy], "o", markersize=3, color="white", zorder=3)
    if not is_numeric or len(columns) <= 8:
        ax.set_xticks(places, columns, **style)
    ax.set(ylim=(0, None), ylabel=matrix.quantity + " (hollow: noisy)" * bool(matrix.noisy.any()))
    ax.grid(color="#e4e7eb")
    ax.spines[["top", "right"]].set_visible(False)
    return lines


def _heat_map(matrix: _Matrix, ax: Any) -> None:
    image = ax.imshow(matrix.times, origin="lower", aspect="auto", cmap="YlOrRd", vmin=0)
    ax.figure.colorbar(
        image, ax=ax, label=matrix.quantity + " (~: noisy)" * bool(matrix.noisy.any())
    )
    if matrix.times.size > _MOST_NUMBERED_CELLS:
        return
    for (row, column), time in np.ndenumerate(matrix.times):
        number = f"{time:.3g}" if time < 999.5 else f"{time:.0f}"
        text = "-" if np.isnan(time) else "~" * bool(matrix.noisy[row, column]) + number
        colour = "white" if time > 0.6 * np.nanmax(matrix.times) else "black"
        ax.text(column, row, text, ha="center", va="center", color=colour, fontsize=8)
