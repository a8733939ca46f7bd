"""A profile as a table for a terminal, a log or a notebook."""

from __future__ import annotations

import io
import shutil
import sys
from collections.abc import Iterator, Sequence

from rich import box
from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, RenderableType
from rich.table import Table as Grid
from rich.text import Text

from layerclock._render import prose, straggler
from layerclock._render.lines import Cost, Line, View, layer_lines, rest_lines, share
from layerclock._render.text import in_unit, percent, plain, printable, unit_for
from layerclock._results.profile import Profile

__all__ = ["Table", "View"]

# Printing a profile with more rows than this shows the slowest few.
_LONGEST_TREE = 60
_SLOWEST = 20

_NARROWEST, _WIDEST, _NOTEBOOK_WIDTH = 60, 120, 110
_BAR = 10
_ASCII = str.maketrans("├└│─█▏▎▍▌▋▊▉±×µ…", "|`|-#   ####~xu~")
_HTML = '<pre style="font-family:monospace;line-height:1.25;overflow-x:auto">{code}</pre>'


class Table:
    """Print it, hand it to `rich`, or leave it as the value of a notebook's cell."""

    def __init__(self, profile: Profile, view: View | None) -> None:
        self._profile = profile
        self._abridged = view is None and len(profile.layers) > _LONGEST_TREE
        self._view = view or (View(top=_SLOWEST) if self._abridged else View())

    def __repr__(self) -> str:
        on_terminal = getattr(sys.stdout, "isatty", bool)()
        width = shutil.get_terminal_size().columns if on_terminal else 80
        lines = self._print(min(max(width, _NARROWEST), _WIDEST)).export_text().splitlines()
        return _encodable("\n".join(line.rstrip() for line in lines))

    def _repr_html_(self) -> str:
        return self._print(_NOTEBOOK_WIDTH).export_html(inline_styles=True, code_format=_HTML)

    def __rich_console__(self, _: Console, options: ConsoleOptions) -> Iterator[RenderableType]:
        profile = self._profile
        title, steps = prose.header(profile)
        yield plain(title, "bold")
        yield plain(steps)
        yield Text()

        layers = layer_lines(profile, self._view)
        notes = list(dict.fromkeys(line.note for line in layers if line.note))
        unit_name, unit = unit_for(profile.step.median)
        yield self._grid(layers, notes, unit, options.max_width)
        yield plain(f"Times are medians in {unit_name} a step. {self._legend()}".strip(), "dim")
        for number, note in enumerate(notes, 1):
            yield plain(f"[{number}] {note}", "dim")
        if between_steps := prose.callbacks(profile):
            yield plain(between_steps)
        for note in (*prose.stalls(profile), *profile.notes):
            yield plain(f"Note: {note}", "yellow")
        if verdict := prose.verdict(profile):
            yield Text()
            yield plain(verdict, "bold")
        if len(profile.replicas) > 1:
            yield Text()
            yield from straggler.describe(profile)

    def _print(self, width: int) -> Console:
        console = Console(file=io.StringIO(), width=width, record=True, force_jupyter=False)
        console.print(self)
        return console

    def _legend(self) -> str:
        if self._abridged:
            return (
                f"These are the {_SLOWEST} slowest of {len(self._profile.layers):,} layers. See "
                "all with .table(), or try .table(by_type=True) or .table(depth=1)."
            )
        return "A line of several layers adds their medians." if self._view.by_type else ""

    def _grid(self, layers: Sequence[Line], notes: list[str], unit: float, width: int) -> Grid:
        profile = self._profile
        rest = rest_lines(profile, self._view)
        lines = [*layers, *rest]
        headings = ["Forward", "Backward", "Total", "Spread", "Share"]
        figures = [
            [
                _time(line.forward, unit, "" if line in rest else "-"),
                _time(line.backward, unit, "" if line in rest else "-"),
                _time(Cost.sum([line.forward, line.backward, line.undivided]), unit, "-"),
                "" if line.spread is None else f"±{min(line.spread, 9.99):.0%}",
                percent(share(line.weight(), profile)) if line.weight() else "",
            ]
            for line in lines
        ]
        if not any(line.backward for line in lines):  # inference: forward is all there is
            headings, figures = headings[2:], [row[2:] for row in figures]
            headings[0] = "Time"

        # Figures are never cut. Names take what is left, then types; each column ends in a space.
        room = (
            width - _BAR - sum(max(map(len, c)) + 1 for c in zip(headings, *figures, strict=True))
        )
        marks = [f" [{notes.index(line.note) + 1}]" if line.note else "" for line in lines]
        names = [printable(line.label) for line in lines]
        types = [printable(line.type) for line in lines]
        name_width = max(
            cell_len(line.branches + name + mark)
            for line, name, mark in zip(lines, names, marks, strict=True)
        )
        type_width = min(max(map(cell_len, types)), max(room - 2 - name_width, room // 4))
        name_width = min(name_width, room - 2 - type_width)

        grid = Grid(box=box.SIMPLE_HEAD, show_edge=False, padding=0)
        by_type = self._view.by_type
        grid.add_column("Type" if by_type else "Layer", no_wrap=True)
        grid.add_column("" if by_type or not type_width else "Type", no_wrap=True, style="dim")
        for heading in headings:
            grid.add_column(heading, justify="right", no_wrap=True)
        grid.add_column(no_wrap=True, width=_BAR, style="cyan")
        longest = max(line.weight() for line in lines)
        for line, name, mark, type, row in zip(lines, names, marks, types, figures, strict=True):
            if layers and rest and line is rest[0]:
                grid.add_row()
            branches = line.branches[-(name_width // 2) :]
            name = _shortened(name, name_width - cell_len(branches + mark))
            bar = _bar(line.weight() / longest if longest else 0)
            cells = [
                branches + name + mark,
                _shortened(type, type_width, keep_end=False),
                *row,
                bar,
            ]
            grid.add_row(*map(Text, cells))
        return grid


def _time(cost: Cost | None, unit: float, missing: str) -> str:
    return in_unit(cost.median, unit) if cost else missing


def _bar(fraction: float) -> str:
    whole, eighths = divmod(round(fraction * _BAR * 8), 8)
    return "█" * whole + " ▏▎▍▌▋▊▉"[eighths].strip()


def _shortened(text: str, width: int, keep_end: bool = True) -> str:
    """Long names mostly differ at their ends, so cut out the middle."""
    if cell_len(text) <= width:
        return text
    for kept in range(min(width, len(text)) - 1, 0, -1):
        end = kept - kept // 3 if keep_end else 0
        short = f"{text[: kept - end]}…{text[len(text) - end :]}"
        if cell_len(short) <= width:
            return short
    return "…"


def _encodable(text: str) -> str:
    """Fall back to ASCII where printing would otherwise raise."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    try:
        text.encode(encoding)
    except UnicodeEncodeError:
        return text.translate(_ASCII).encode(encoding, "backslashreplace").decode(encoding)
    return text
