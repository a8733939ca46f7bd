"""The work, efficiency and memory of two runs, side by side."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from rich.console import RenderableType
from rich.text import Text

from layerclock._export.tables.printing import LayerName, new_grid
from layerclock._export.text import counted, percent, plain, scaled, size
from layerclock._model.comparison import CostChange

_MOST_LAYERS = 8
_COLUMNS: dict[str, Callable[[Any], str]] = {"FLOPs": scaled, "Efficiency": percent, "Memory": size}


def describe(changes: Sequence[CostChange]) -> Iterator[RenderableType]:
    if not changes:
        return
    grid = new_grid([""], list(_COLUMNS))
    for name, before, after in changes[: 1 + _MOST_LAYERS]:
        grid.add_row(LayerName(name), *map(_cell, _COLUMNS.values(), before, after))
    hidden = len(changes) - 1 - _MOST_LAYERS
    more = f" {counted(hidden, 'line')} not shown." * (hidden > 0)
    yield Text()
    yield grid
    yield plain(
        f"These are a step's, and the step's efficiency is its share of the peak.{more}", "dim"
    )


def _cell(shown: Callable[[Any], str], *values: float | None) -> Text:
    """A figure that has not changed stands once."""
    texts = ("?" if each is None else shown(each) if each else "-" for each in values)
    return plain(" → ".join(dict.fromkeys(texts)))
