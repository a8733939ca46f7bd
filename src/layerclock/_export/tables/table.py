"""A profile as a table."""

from __future__ import annotations

from collections.abc import Iterator

from rich.console import Console, ConsoleOptions, RenderableType
from rich.text import Text

from layerclock._export.tables import prose, run_prose, straggler
from layerclock._export.tables.cost_tables import CostTables
from layerclock._export.tables.grid import layout
from layerclock._export.tables.lines import View, layer_lines, rest_lines, unowned_lines
from layerclock._export.tables.printing import Printable
from layerclock._export.tables.verdict import verdict
from layerclock._export.text import plain, unit_for
from layerclock._model.profile import Profile

__all__ = ["Table", "View"]

# Printing a profile with more rows than this shows the slowest few.
_LONGEST_TREE = 60
_SLOWEST = 20


class Table(Printable):
    def __init__(self, profile: Profile, view: View | None) -> None:
        self._profile = profile
        self._abridged = view is None and len(profile.layers) > _LONGEST_TREE
        self._view = view or (View(top=_SLOWEST) if self._abridged else View())

    def __rich_console__(self, _: Console, options: ConsoleOptions) -> Iterator[RenderableType]:
        profile = self._profile
        title, steps = prose.header(profile)
        yield plain(title, "bold")
        yield from map(plain, filter(None, [run_prose.wall_time(profile), steps]))
        yield Text()

        layers = layer_lines(profile, self._view)
        notes = list(dict.fromkeys(line.note for line in layers if line.note))
        unit_name, unit = unit_for(profile.step.median)
        yield layout(
            profile,
            layers,
            [*rest_lines(profile, self._view), *unowned_lines(profile)],
            headings=("Type", "") if self._view.by_type else ("Layer", "Type"),
            notes=notes,
            unit=unit,
            width=options.max_width,
        )
        legend = [
            f"Times are medians in {unit_name} a step, and shares are of the total.",
            prose.clocks(profile),
            prose.estimates(profile),
            self._legend(),
        ]
        yield plain(" ".join(filter(None, legend)), "dim")
        yield plain(prose.overhead(profile), "dim")
        if kind := prose.step_kind(profile):
            yield plain(kind, "dim")
        for number, note in enumerate(notes, 1):
            yield plain(f"[{number}] {note}", "dim")
        if between_steps := prose.callbacks(profile):
            yield plain(between_steps)
        for note in prose.warnings(profile):
            yield plain(f"Note: {note}", "yellow")
        costs = CostTables(profile, profile._costs, self._view) if profile._costs else None
        yield from costs.render(unit_name, unit) if costs else ()
        if findings := run_prose.findings(profile):
            yield Text()
            yield from map(plain, findings)
        if slowest := verdict(profile):
            yield Text()
            yield plain(slowest, "bold")
        yield from map(plain, costs.findings() if costs else ())
        if len(profile.replicas) > 1:
            yield Text()
            yield from straggler.describe(profile)

    def _legend(self) -> str:
        if self._abridged:
            return (
                f"These are the {_SLOWEST} slowest of {len(self._profile.layers):,} layers. See "
                "all with .table(), or try .table(by_type=True) or .table(depth=1)."
            )
        return "A line of several layers adds their medians." if self._view.by_type else ""
