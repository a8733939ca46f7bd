"""Lay lines out in columns, within a given width."""

from __future__ import annotations

from collections.abc import Sequence

from rich import box
from rich.cells import cell_len, chop_cells
from rich.table import Table as Grid
from rich.text import Text

from layerclock._export.tables.lines import Line, cells_of
from layerclock._export.tables.printing import fold
from layerclock._export.text import printable
from layerclock._model.profile import Profile

_BAR = 10
_LEAST_TYPE = 7  # a type cut shorter than this tells nothing
_LEAST_NAME = 12


def layout(
    profile: Profile,
    layers: Sequence[Line],
    rest: Sequence[Line],
    *,
    headings: tuple[str, str],
    notes: Sequence[str],
    unit: float,
    width: int,
) -> Grid:
    """Figures and names are never cut. A type is shortened or left out, and a long name folded."""
    lines = [*layers, *rest]
    figures = _figures(profile, layers, rest, unit)
    room = width - _BAR - sum(max(map(len, [name, *cells])) + 1 for name, cells in figures.items())
    names = [
        printable(line.label) + (f" [{notes.index(line.note) + 1}]" if line.note else "")
        for line in lines
    ]
    longest_name = max(cell_len(line.branches + n) for line, n in zip(lines, names, strict=True))
    name_room = max(room - 1, _LEAST_NAME)

    columns = {
        headings[0]: [_folded(line, n, name_room) for line, n in zip(lines, names, strict=True)]
    }
    if (type_room := room - longest_name - 2) >= _LEAST_TYPE and layers:
        columns[headings[1]] = [_shortened(printable(line.type), type_room) for line in lines]
    longest = max((line.weight() for line in lines if not line.is_remainder), default=0)
    bars = ["" if line.is_remainder else _bar(line.weight() / (longest or 1)) for line in lines]

    grid = Grid(box=box.SIMPLE_HEAD, show_edge=False, padding=0)
    for heading, style in zip(columns, ("", "dim"), strict=False):
        grid.add_column(heading, no_wrap=True, style=style)
    for heading in figures:
        grid.add_column(heading, justify="right", no_wrap=True)
    grid.add_column(no_wrap=True, width=_BAR, style="cyan")
    for index, cells in enumerate(zip(*columns.values(), *figures.values(), bars, strict=True)):
        if index and index == len(layers):
            grid.add_row()
        grid.add_row(*map(Text, cells))
    return grid


def _figures(
    profile: Profile, layers: Sequence[Line], rest: Sequence[Line], unit: float
) -> dict[str, list[str]]:
    """Without the columns that would say nothing."""
    cells = cells_of([*layers, *rest], profile, unit)
    columns = {heading: [cell.text for cell in column] for heading, column in cells.items()}
    for heading in ("Forward", "Backward"):  # what is no layer has no pass to miss
        columns[heading][len(layers) :] = (x.strip("-") for x in columns[heading][len(layers) :])
    if all(cell.value is None for cell in cells["Backward"]):
        del columns["Forward"], columns["Backward"]
        columns = {"Time": columns.pop("Total"), **columns}
    return {
        heading: texts for heading, texts in columns.items() if heading != "Spread" or any(texts)
    }


def _bar(fraction: float) -> str:
    whole, eighths = divmod(round(fraction * _BAR * 8), 8)
    return "█" * whole + " ▏▎▍▌▋▊▉"[eighths].strip()


def _folded(line: Line, name: str, width: int) -> str:
    """The tree's lines go on beside it."""
    branches = line.branches[-(width // 4 * 2) :]
    trunk = branches.replace("├", "│").replace("└", " ")
    return branches + f"\n{trunk} ".join(fold(name, width - len(branches)))


def _shortened(text: str, width: int) -> str:
    return text if cell_len(text) <= width else f"{chop_cells(text, width - 1)[0]}…"
