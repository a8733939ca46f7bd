"""Flat sheets, as CSV or a pandas DataFrame, and that of a profile's layers."""

from __future__ import annotations

import csv
import io
from typing import Any, NamedTuple

from layerclock._analysis.costs import counts_in, is_estimate
from layerclock._analysis.headroom import Accounts
from layerclock._errors import optional_import
from layerclock._export.text import printable
from layerclock._model.profile import COLUMNS, Profile, Row
from layerclock._model.records import PASSES

_FACTS = ("path", "name", "type", "depth", "params", "output_shape", "calls", "clock")

_UPDATES = ("optimizer_median_s", "optimizer_self_median_s", "optimizer_estimated")
_COSTS = ("forward_flops", "backward_flops", "bytes_moved", "efficiency", "lost_s", "bound")
_MEMORY = ("param_bytes", "gradient_bytes", "optimizer_bytes", "saved_bytes")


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
    counts, accounts = counts_in(profile), Accounts(profile)
    has_updates = any(row.optimizer for row in profile)

    def updates(row: Row) -> list[Any]:
        medians = [each and each.median for each in (row.optimizer, row._optimizer_self)]
        return [*medians, is_estimate(row.optimizer)] * has_updates

    def costs(row: Row) -> list[Any]:
        if not profile._costs:
            return []
        account = accounts.of([row], own=False)
        is_whole = account.works and not account.uncounted
        moved, bound = (account.bytes, account.bound) if is_whole else (None, None)
        work = [row.forward_flops, row.backward_flops, moved, row.efficiency, account.lost, bound]
        memory = account.memory
        return [*work, row.param_bytes, memory.gradients, memory.optimizer, row.saved_bytes]

    def cells(row: Row) -> list[Any]:
        times = [(timing := getattr(row, name)) and getattr(timing, each) for name, each in seconds]
        facts, numbers = ([getattr(row, name) for name in names] for names in (_FACTS, counts))
        estimated = [each for each in PASSES if is_estimate(getattr(row, each))]
        fusion = [" ".join(estimated), ", ".join(row.fused_with)] * profile.fused
        return [*facts, row._both.count if row._both else 0, *times, row.note, *numbers, *fusion]

    headings = [*_FACTS, "steps", *(f"{name}_{each}_s" for name, each in seconds), "note", *counts]
    headings += ["estimated", "fused_with"] * profile.fused
    headings += _UPDATES * has_updates + (*_COSTS, *_MEMORY) * bool(profile._costs)
    return Sheet(headings, [[*cells(row), *updates(row), *costs(row)] for row in profile.layers])


def _inert(cell: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    if not isinstance(cell, str):
        return cell
    text = printable(cell)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
