"""A profile as a table."""

from __future__ import annotations

from collections.abc import Iterator

from rich.console import Console, ConsoleOptions, RenderableType
from rich.text import Text

from layerclock._analysis.groups import MOST_LINES, groups_of, is_large
from layerclock._export.tables import group_prose, prose, run_prose, straggler
from layerclock._export.tables.cost_tables import CostTables
from layerclock._export.tables.grid import layout
from layerclock._export.tables.lines import Outline, View, rest_lines, unowned_lines
from layerclock._export.tables.printing import Printable
from layerclock._export.tables.verdict import verdict
from layerclock._export.text import plain, unit_for
from layerclock._model.profile import Profile

__all__ = ["Table", "View"]

_SLOWEST = 20  # are shown of a tree that is too long even when grouped


class Table(Printable):
    def __init__(self, profile: Profile, view: View | None) -> None:
        self._profile, self._is_default = profile, view is None
        self._outline = Outline(profile, view or View(group=is_large(profile)))
        if view is None and is_large(profile) and len(self._outline.lines()) > MOST_LINES:
            self._outline = Outline(profile, View(top=_SLOWEST, group=True))

    def __rich_console__(self, _: Console, options: ConsoleOptions) -> Iterator[RenderableType]:
        profile, view = self._profile, self._outline.view
        # What a large model's closing lines name does not depend on how its rows are listed.
        groups = self._outline.groups if view.group else groups_of(profile)
        title, steps = prose.header(profile)
        yield plain(title, "bold")
        yield from map(plain, filter(None, [run_prose.wall_time(profile), steps]))
        yield Text()

        layers = self._outline.lines()
        rest = [*rest_lines(profile, view, groups), *unowned_lines(profile)]
        notes = list(dict.fromkeys(line.note for line in layers if line.note))
        unit_name, unit = unit_for(profile.step.median)
        yield layout(
            profile,
            layers,
            rest,
            headings=("Type", "") if view.by_type else ("Layer", "Type"),
            notes=notes,
            unit=unit,
            width=options.max_width,
        )
        legend = [
            f"Times are medians in {unit_name} a step, and shares are of the total.",
            prose.clocks(profile),
            prose.estimates(profile),
            prose.update_estimates(line.undivided for line in rest if line.level),
            *self._legend(),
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
        costs = CostTables.of(profile, None if self._is_default else view)
        yield from costs.render(unit_name, unit, options.max_width) if costs else ()
        if findings := [*run_prose.findings(profile), *group_prose.out_of_line(groups, profile)]:
            yield Text()
            yield from map(plain, findings)
        if slowest := verdict(profile, groups):
            yield Text()
            yield plain(slowest, "bold")
        yield from map(plain, costs.findings() if costs else ())
        if len(profile.replicas) > 1:
            yield Text()
            yield from straggler.describe(profile)

    def _legend(self) -> Iterator[str | None]:
        profile, outline, view = self._profile, self._outline, self._outline.view
        if view.by_type:
            yield "A type has its layers' own time, without the layers in them. It adds medians."
        else:
            yield group_prose.added_up(outline.groups)
            yield group_prose.folded(outline.idle, profile)
        if self._is_default and view.group:
            yield f"These are the {view.top} slowest." if view.top else None
            yield (
                f"See all {len(profile.layers):,} layers with .table(), or try "
                ".table(group=True, top=10) or .table(by_type=True)."
            )
