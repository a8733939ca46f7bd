"""The page's table of layers: one by one, and with repeated blocks added up."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import Literal, NamedTuple

from layerclock._analysis.costs import share
from layerclock._analysis.groups import is_large
from layerclock._export.tables import group_prose, prose
from layerclock._export.tables.cost_tables import CostTables
from layerclock._export.tables.lines import Cell, Line, Outline, View, cells_of, time_cell
from layerclock._export.text import dimensions, html_text, unit_for
from layerclock._model.profile import Profile, Row
from layerclock._model.records import PASSES

_OPEN_ROWS = 80  # a tree with more starts folded

# The narrowest window that has room for a column. `page.css` has their widths.
_Room = Literal["narrow", "medium", "wide", "widest"]
_COSTS: dict[str, _Room] = {
    "Lost": "wide",
    "Efficiency": "medium",
    "FLOPs": "medium",
    "Bytes": "wide",
    "Saved": "widest",
    "Memory": "medium",
}


class _Column(NamedTuple):
    heading: str
    cells: Sequence[Cell]
    room: _Room = "medium"
    is_text: bool = False


def _columns(lines: Sequence[Line], profile: Profile) -> Iterator[_Column]:
    """Those after a layer's name, its share and its bar, which no column can push out of sight."""
    _, unit = unit_for(profile.step.median)
    figures = cells_of(lines, profile, unit)
    del figures["Share"]
    if not any(line.backward for line in lines):
        del figures["Forward"], figures["Backward"]
    minor: _Room = "widest" if profile._costs else "wide"
    rooms: dict[str, _Room] = {"Total": "narrow", "Spread": minor}
    for heading, cells in figures.items():
        yield _Column(heading, cells, rooms.get(heading, "medium"))
    if any(line.optimizer for line in lines):
        yield _Column("Optimizer", [time_cell(line.optimizer, unit, "") for line in lines])
    if tables := CostTables.of(profile):
        costs = tables.cells_of(tables.accounts_of(lines), unit)
        yield from (_Column(x, costs[x], room) for x, room in _COSTS.items() if x in costs)
    params = [0 if line.own else sum(row.params for row in line.rows) for line in lines]
    yield _Column("Params", [Cell(n, f"{n:,}" if n else "") for n in params], minor)
    yield _Column("Type", [Cell(None, line.type) for line in lines], is_text=True)
    yield _Column("Output", [Cell(None, _output(line)) for line in lines], minor, is_text=True)


def section(profile: Profile) -> Iterator[str]:
    grouped = Outline(profile, View(group=True))
    has_groups = bool(grouped.idle) or len(grouped.groups) < len(profile.layers)
    yield f"<section><h2>Layers <small>{len(profile.layers):,}</small>"
    if has_groups:
        checked = " checked" * is_large(profile)
        yield f'<label><input id="group" type="checkbox"{checked}>Add up repeats</label>'
    yield '<input id="filter" type="search" placeholder="Filter" aria-label="Filter"></h2>'
    if has_groups:
        remarks = [group_prose.added_up(grouped.groups), group_prose.folded(grouped.idle, profile)]
        yield from _table("groups", grouped.lines(), remarks, profile)
    yield from _table("layers", Outline(profile, View()).lines(), [], profile)
    yield "</section>"


def _table(
    name: str, lines: Sequence[Line], remarks: Sequence[str | None], profile: Profile
) -> Iterator[str]:
    unit_name, unit = unit_for(profile.step.median)
    columns, shares = list(_columns(lines, profile)), cells_of(lines, profile, unit)["Share"]
    yield f'<div id="{name}"><div class="scroll"><table><thead><tr>'
    yield _heading("Layer", "text") + _heading("Share", "") + "<td></td>"
    yield from (_heading(each.heading, _classes(each)) for each in columns)
    yield "</tr></thead><tbody>"
    for index, (line, below) in enumerate(zip_longest(lines, lines[1:])):
        is_open = len(lines) <= _OPEN_ROWS if below and below.level > line.level else None
        paths = " ".join(row.path for row in line.rows if row.path != line.path)
        yield (
            f'<tr data-level="{line.level}" data-path="{html_text(line.path)}" '
            f'data-words="{html_text(f"{line.type} {paths}")}">'
            f'<th scope="row" style="--level:{line.level}" title="{html_text(line.path)}">'
            f"{_name(line, is_open)}</th>{_cell(shares[index], 'share')}{_bars(line, profile)}"
            f"{''.join(_cell(each.cells[index], _classes(each)) for each in columns)}</tr>"
        )
    legend = [
        f"Times are medians in {unit_name} a step, and a parent includes its children.",
        "A full bar is the whole step.",
        *remarks,
        prose.clocks(profile),
        prose.estimates(profile),
        "Optimizer is the time to update a layer's weights, which its total and share leave out."
        * any(line.optimizer for line in lines),
        prose.update_estimates(line.optimizer for line in lines),
        "Memory is the weights, their gradients, the optimizer's state and the saved tensors."
        * bool(profile._costs),
        "Click a heading to sort.",
    ]
    aside = html_text(" ".join(filter(None, legend)))
    yield f'</tbody></table></div><p class="aside">{aside}</p></div>'


def _classes(column: _Column) -> str:
    return column.room + " text" * column.is_text


def _heading(text: str, classes: str) -> str:
    return f'<th scope="col" class="{classes}"><button>{text}</button></th>'


def _cell(cell: Cell, classes: str) -> str:
    value = -1 if cell.value is None else cell.value
    return f'<td class="{classes}" data-value="{value}">{html_text(cell.text)}</td>'


def _name(line: Line, is_open: bool | None) -> str:
    """`is_open` is None for a line with nothing below it."""
    pieces = map(html_text, re.split(r"(?<=[/_])(?!\*)", line.label))
    name = f"<bdi>{'<wbr>'.join(pieces)}</bdi>"
    if is_open is not None:
        name = f'<button aria-expanded="{str(is_open).lower()}">{name}</button>'
    fused = prose.fused_with(line.rows[0]) if len(line.rows) == 1 else None
    remarks = "; ".join(filter(None, [fused, line.note]))
    return f"{name}<small>{html_text(remarks)}</small>" if remarks else name


def _output(line: Line) -> str:
    shapes = set() if line.own else set(filter(None, map(_shape, line.rows)))
    return f"{len(shapes)} shapes" if len(shapes) > 1 else "".join(shapes)


def _shape(row: Row) -> str:
    shape = row.output_shape
    several = shape and any(isinstance(each, tuple) for each in shape)
    return "" if shape is None else f"{len(shape)} outputs" if several else dimensions(shape)  # type: ignore[arg-type]


def _bars(line: Line, profile: Profile) -> str:
    """On one scale, that of the step, in every row and in both tables."""
    bars = (
        f'<i class="{p}" style="width:{share(line.weight(p), profile):.2%}"></i>' for p in PASSES
    )
    return f'<td class="bars"><div>{"".join(bars)}</div></td>'
