"""A profile's layers as a flat sheet: CSV, or a pandas DataFrame."""

from __future__ import annotations

import csv
import io
from typing import Any

from layerclock._errors import optional_import
from layerclock._export.text import printable
from layerclock._model.profile import Profile, Row

_FACTS = ("path", "name", "type", "depth", "params", "output_shape", "calls", "clock")
_FIGURES = [
    *(
        (each, s)
        for each in ("forward", "backward")
        for s in ("median", "mean", "p95", "min", "max")
    ),
    *(
        (f"{each}_{kind}", "median")
        for kind in ("self", "host")
        for each in ("forward", "backward")
    ),
]
_SECONDS = [f"{timing}_{statistic}_s" for timing, statistic in _FIGURES]
_COLUMNS = [*_FACTS, "steps", *_SECONDS, "note"]


def _cells(row: Row) -> list[Any]:
    timings = ((getattr(row, name), statistic) for name, statistic in _FIGURES)
    seconds = [timing and getattr(timing, statistic) for timing, statistic in timings]
    steps = row._both.count if row._both else 0
    return [*(getattr(row, fact) for fact in _FACTS), steps, *seconds, row.note]


def _sheet(profile: Profile) -> tuple[list[str], list[list[Any]]]:
    if profile.bootstraps is None:
        return _COLUMNS, list(map(_cells, profile.layers))
    return [*_COLUMNS, "bootstraps"], [[*_cells(row), row.bootstraps] for row in profile.layers]


def to_dataframe(profile: Profile) -> Any:
    return dataframe_of(*_sheet(profile))


def to_csv(profile: Profile) -> str:
    return csv_of(*_sheet(profile))


def dataframe_of(columns: list[str], rows: list[list[Any]]) -> Any:
    """Columns whose names end in `_s` are seconds."""
    frame = optional_import("pandas", "A DataFrame").DataFrame(rows, columns=columns)
    return frame.astype({name: float for name in columns if name.endswith("_s")})


def csv_of(columns: list[str], rows: list[list[Any]]) -> str:
    out = io.StringIO()
    out.write("\ufeff")  # without which Excel misreads UTF-8
    csv.writer(out).writerows(map(_inert, row) for row in [columns, *rows])
    return out.getvalue()


def _inert(cell: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    if not isinstance(cell, str):
        return cell
    text = printable(cell)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
