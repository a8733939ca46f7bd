"""Flat sheets, as CSV or a pandas DataFrame, and that of a profile's layers."""

from __future__ import annotations

import csv
import io
from typing import Any, NamedTuple

from layerclock._analysis.costs import counts_in, is_estimate
from layerclock._errors import optional_import
from layerclock._export.text import printable
from layerclock._model.profile import COLUMNS, Profile, Row
from layerclock._model.records import PASSES

_FACTS = ("path", "name", "type", "depth", "params", "output_shape", "calls", "clock")


class Sheet(NamedTuple):
    columns: list[str]  # those whose names end in `_s` are seconds
    rows: list[list[Any]]

    def to_dataframe(self) -> Any:
        frame = optional_import("pandas", "A DataFrame").DataFrame(self.rows, columns=self.columns)
        return frame.astype({name: float for name in self.columns if name.endswith("_s")})

    def to_csv(self) -> str:
        out = io.StringIO()
        out.write("\ufeff")  # without which Excel misreads UTF-8
        csv.writer(out).writerows(map(_inert, row) for row in [self.columns, *self.rows])
        return out.getvalue()


def sheet_of(profile: Profile) -> Sheet:
    seconds = [(name, each) for name, column in COLUMNS.items() for each in column.statistics]
    counts = counts_in(profile)

    def cells(row: Row) -> list[Any]:
        times = [(timing := getattr(row, name)) and getattr(timing, each) for name, each in seconds]
        facts, numbers = ([getattr(row, name) for name in names] for names in (_FACTS, counts))
        estimated = [each for each in PASSES if is_estimate(getattr(row, each))]
        fusion = [" ".join(estimated), ", ".join(row.fused_with)] * profile.fused
        return [*facts, row._both.count if row._both else 0, *times, row.note, *numbers, *fusion]

    headings = [*_FACTS, "steps", *(f"{name}_{each}_s" for name, each in seconds), "note", *counts]
    headings += ["estimated", "fused_with"] * profile.fused
    return Sheet(headings, list(map(cells, profile.layers)))


def _inert(cell: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    if not isinstance(cell, str):
        return cell
    text = printable(cell)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
