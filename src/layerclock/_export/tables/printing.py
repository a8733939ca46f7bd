"""Show something that `rich` can draw in a terminal, a log or a notebook."""

from __future__ import annotations

import io
import re
import shutil
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from rich import box
from rich.cells import cell_len, chop_cells
from rich.console import Console, ConsoleOptions
from rich.measure import Measurement
from rich.table import Table as Grid
from rich.text import Text

from layerclock._export.text import printable

_NARROWEST, _WIDEST, _NOTEBOOK_WIDTH = 60, 120, 110
_ASCII = str.maketrans("├└│─█▏▎▍▌▋▊▉±×µ…→", "|`|-#   ####~xu~>")
_HTML = '<pre style="font-family:monospace;line-height:1.25;overflow-x:auto">{code}</pre>'


class Printable:
    """Print it, hand it to `rich`, or leave it as the value of a notebook's cell."""

    def __repr__(self) -> str:
        on_terminal = getattr(sys.stdout, "isatty", bool)()
        width = shutil.get_terminal_size().columns if on_terminal else 80
        text = self._print(min(max(width, _NARROWEST), _WIDEST)).export_text()
        return "\n".join(line.rstrip() for line in _encodable(text).splitlines())

    def _repr_html_(self) -> str:
        return self._print(_NOTEBOOK_WIDTH).export_html(inline_styles=True, code_format=_HTML)

    def _print(self, width: int) -> Console:
        console = Console(file=io.StringIO(), width=width, record=True, force_jupyter=False)
        console.print(self)
        return console


def new_grid(names: Sequence[Any], figures: Sequence[str], justify: Any = "left") -> Grid:
    """Names are folded where they are long. Figures never are."""
    grid = Grid(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for heading in names:
        grid.add_column(heading, justify=justify, overflow="fold")
    for heading in figures:
        grid.add_column(heading, justify="right", no_wrap=True)
    return grid


def fold(name: str, width: int) -> list[str]:
    """Break after a "/" or "_" where that is possible. Later lines leave room for an indent."""
    pieces = [""]
    for part in re.split(r"(?<=[/_])(?!\*)|(?= ×)", name):
        if cell_len(pieces[-1] + part) <= width - (len(pieces) > 1):
            pieces[-1] += part
        else:
            pieces += chop_cells(part.lstrip(), max(width - 1, 2))
    return list(filter(None, pieces))


class LayerName:
    """A cell that is folded to its column."""

    def __init__(self, name: str) -> None:
        self._name = printable(name)

    def __rich_measure__(self, *_: object) -> Measurement:
        return Measurement(1, cell_len(self._name))

    def __rich_console__(self, _: Console, options: ConsoleOptions) -> Iterator[Text]:
        yield Text("\n ".join(fold(self._name, options.max_width)))


def _encodable(text: str) -> str:
    """Fall back to ASCII where printing would otherwise raise."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    try:
        text.encode(encoding)
    except UnicodeEncodeError:
        return text.translate(_ASCII).encode(encoding, "backslashreplace").decode(encoding)
    return text
