"""What `costs=True` adds to a table: layers by the time that they lose, and by their memory."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from rich.cells import cell_len
from rich.console import RenderableType
from rich.text import Text

from layerclock._analysis.costs import is_estimate
from layerclock._analysis.groups import is_large
from layerclock._analysis.headroom import Account, Accounts, by_loss
from layerclock._export.tables import cost_prose
from layerclock._export.tables.lines import Cell, Line, Outline, View
from layerclock._export.tables.printing import LayerName, new_grid
from layerclock._export.text import ESTIMATE, counted, in_unit, percent, plain, scaled, size
from layerclock._model.profile import Profile
from layerclock._model.work import Costs

_MOST_LINES = 8
_UNKNOWN = "?"
_WORK = ("Lost", "FLOPs", "Bytes", "Efficiency", "Bound by")
_MEMORY = {
    "Weights": "weights",
    "Gradients": "gradients",
    "Optimizer": "optimizer",
    "Saved": "saved",
    "Memory": "total",
}


class CostTables:
    def __init__(self, profile: Profile, costs: Costs, view: View) -> None:
        self._profile, self.costs, self._top = profile, costs, view.top or _MOST_LINES
        self._view = replace(view, sort="total", top=None, group=view.group or is_large(profile))
        self._accounts = Accounts(profile)
        self.step = self._accounts.of_step()

    @classmethod
    def of(cls, profile: Profile, view: View | None = None) -> CostTables | None:
        return cls(profile, profile._costs, view or View()) if profile._costs else None

    @cached_property
    def ranked(self) -> list[tuple[str, Account]]:
        """Lines that do not overlap, with those that lose the most first."""
        lines = Outline(self._profile, self._view).lines()
        return by_loss(zip(map(self._name_of, lines), self.accounts_of(lines), strict=True))

    def accounts_of(self, lines: Sequence[Line]) -> list[Account]:
        return [self._accounts.of(each.rows, each.own) for each in lines]

    def render(self, unit_name: str, unit: float, width: int) -> Iterator[RenderableType]:
        if warning := cost_prose.warning(self.costs):
            yield plain(f"Note: {warning}", "yellow")
        if working := [each for each in self.ranked if each[1].works]:
            yield Text()
            yield self._grid(working[: self._top], _WORK, unit, width)
            legend = self.legend(unit_name)
            yield plain(_and_more(working, self._top, "that lose less") + legend, "dim")
        holding = [each for each in self.ranked if each[1].memory.total]
        if self.step.memory.total:
            holding.sort(key=lambda each: -each[1].memory.total)
            yield Text()
            yield self._grid(
                [*holding[: self._top], ("all", self.step)], list(_MEMORY), unit, width
            )
            more = _and_more(holding, self._top, "that hold less")
            if legend := (more + self.memory_legend()).strip():
                yield plain(legend, "dim")

    def legend(self, unit_name: str = "") -> str:
        sentences = (
            cost_prose.roofline_legend(self.costs, unit_name),
            cost_prose.estimates(self.costs),
            f"{_UNKNOWN} marks an op that cannot be counted." if self.step.uncounted else None,
        )
        return " ".join(filter(None, sentences))

    def memory_legend(self) -> str:
        if not self.step.memory.saved:
            return ""
        traced = " as traced: a compiler may keep fewer" * self._profile.fused
        held = size(self.step.held - self.step.memory.gradients)
        ends = f" If gradients are freed after each step, the forward pass ends with {held}."
        ends *= bool(self.step.memory.gradients) and not self._profile.fused
        return f"Saved are the tensors that the backward pass needs{traced}.{ends}"

    def findings(self) -> list[str]:
        sentences = (
            cost_prose.step_work(self.step, self.costs),
            cost_prose.most_to_gain(self.ranked),
        )
        return list(filter(None, sentences))

    def cells_of(self, accounts: Sequence[Account], unit: float) -> dict[str, list[Cell]]:
        """By heading, without the columns that would say nothing."""
        cells = [self._work_cells(x, unit) | self._memory_cells(x) for x in accounts]
        columns = {name: [each[name] for each in cells] for name in (*_WORK, *_MEMORY)}
        return {x: column for x, column in columns.items() if any(c.text != "-" for c in column)}

    def _name_of(self, line: Line) -> str:
        """A place in a list does not say what a layer is."""
        is_numbered = not self._view.by_type and re.search(r"(^|/)[\d*]+$", line.path)
        return f"{line.label} ({line.type})" if is_numbered and line.type else line.label

    def _grid(
        self, lines: Sequence[tuple[str, Account]], headings: Sequence[str], unit: float, width: int
    ) -> RenderableType:
        columns = self.cells_of([account for _, account in lines], unit)
        shown = [each for each in headings if each in columns]
        if [each for each in shown if each in _MEMORY] == ["Weights", "Memory"]:
            shown.remove("Memory")
        grid = new_grid(["Type" if self._view.by_type else "Layer"], shown)
        room = width - sum(max(len(x), *(len(c.text) for c in columns[x])) + 2 for x in shown)
        names = [name for name, _ in self.ranked]
        for index, (name, _) in enumerate(lines):
            label = LayerName(_shortened(name, names, room))
            grid.add_row(label, *(plain(columns[each][index].text) for each in shown))
        return grid

    def _work_cells(self, account: Account, unit: float) -> dict[str, Cell]:
        def time(seconds: float) -> str:
            return ESTIMATE * is_estimate(account.timing) + in_unit(seconds, unit)

        mark = ESTIMATE * self.costs.is_estimate
        cells = {
            "Lost": _cell(account.lost, time),
            "FLOPs": _cell(account.flops, lambda each: mark + scaled(each)),
            "Bytes": _cell(account.bytes, lambda each: mark + size(each)),
            "Efficiency": _cell(account.efficiency, percent),
            "Bound by": Cell(None, account.bound or "-"),
        }
        unknown = dict.fromkeys(cells if account.uncounted else (), Cell(None, _UNKNOWN))
        return cells | unknown

    def _memory_cells(self, account: Account) -> dict[str, Cell]:
        is_unsure = bool(account.memory.saved) and (self.costs.is_estimate or self._profile.fused)
        cells = {}
        for heading, kind in _MEMORY.items():
            mark = ESTIMATE * (is_unsure and kind in ("saved", "total"))
            held = getattr(account.memory, kind)
            cells[heading] = Cell(held or None, mark + size(held) if held else "-")
        return cells


def _cell(value: float | None, shown: Callable[[Any], str]) -> Cell:
    return Cell(value, shown(value) if value else "-")


def _shortened(path: str, paths: Sequence[str], width: int) -> str:
    """Without the start of it, as far as the rest is its alone."""
    shown, rest = path, path
    while cell_len(shown) > width and "/" in rest:
        rest = rest.partition("/")[2]
        if sum(f"/{each}".endswith(f"/{rest}") for each in paths) > 1:
            break
        shown = f"…/{rest}"
    return shown


def _and_more(lines: Sequence[object], shown: int, which: str) -> str:
    hidden = len(lines) - shown
    return f"Not shown: {counted(hidden, 'line')} {which}. " if hidden > 0 else ""
