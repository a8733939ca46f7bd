"""The ops in each layer as a table."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rich.console import Console, ConsoleOptions, RenderableType
from rich.table import Table as Grid
from rich.text import Text

from layerclock._export.tables import prose
from layerclock._export.tables.printing import Printable, new_grid
from layerclock._export.text import counted, in_unit, percent, plain, unit_for
from layerclock._model.ops import PHASE, LayerOps, Op, Ops, PassOps
from layerclock._model.records import PASSES

_MOST_PASSES = 8
_MOST_OPS = 6
_LEAST_SHARE = 0.01
_DOMINANT = 0.75  # the verdict names ops until they make up this much of the pass


class _Pass(NamedTuple):
    layer: LayerOps
    name: str
    found: PassOps

    @property
    def is_whole_phase(self) -> bool:
        """The loss has two passes, where the optimizer has nothing to tell apart."""
        return self.layer.type == PHASE and not (self.layer.forward and self.layer.backward)

    def seconds(self, op: Op) -> float:
        """In a step of this pass, be it one in which the op does not run."""
        return op.time.median * op.time.count / self.found.time.count

    def share(self, seconds: float) -> float:
        return min(seconds / (self.found.time.median or 1), 1.0)


class OpTable(Printable):
    def __init__(self, ops: Ops, whole: bool) -> None:
        self._ops, self._whole = ops, whole

    def __rich_console__(self, _: Console, __: ConsoleOptions) -> Iterator[RenderableType]:
        profile = self._ops.profile
        yield plain(prose.header(profile)[0], "bold")
        yield Text()
        passes = [
            _Pass(layer, name, found)
            for layer in self._ops.layers
            for name in PASSES
            if (found := getattr(layer, name))
        ]
        passes.sort(key=lambda each: each.found.time.median, reverse=True)
        shown = passes if self._whole else passes[:_MOST_PASSES]
        if shown:
            unit_name, unit = unit_for(shown[0].found.time.median)
            yield self._grid(shown, unit)
            yield plain(
                f"Times are medians in {unit_name} a step, over {profile.step.count} steps under "
                "the framework's profiler."
                + " A pass leaves out the layers in it."
                * (shown[0].layer.type != PHASE),
                "dim",
            )
        if hidden := len(passes) - len(shown):
            yield plain(f"See {hidden:,} more with .table(), or name one with layer=.", "dim")
        for layer in dict.fromkeys([each.layer for each in shown] or self._ops.layers):
            if layer.note:
                yield plain(f"{layer.path}: {layer.note}", "dim")
        for note in profile.notes:
            yield plain(f"Note: {note}", "yellow")
        if shown and shown[0].found.ops:
            yield Text()
            yield plain(_verdict(shown[0]), "bold")

    def _grid(self, passes: Sequence[_Pass], unit: float) -> Grid:
        fused = any(op.holds for each in passes for op in each.found.ops)
        grid = new_grid(["Kernel" if fused else "Op"], ("Calls", "Time", "Share"))
        if fused:
            grid.add_column("Holds", overflow="fold", style="dim")
        for each in passes:
            if grid.rows:
                grid.add_row()
            title = plain(each.layer.path + f", {each.name}" * (not each.is_whole_phase), "bold")
            grid.add_row(title, "", plain(in_unit(each.found.time.median, unit), "bold"))
            for label, calls, seconds, holds in self._lines(each):
                cells = [f"  {label}", calls, in_unit(seconds, unit), percent(each.share(seconds))]
                grid.add_row(*map(plain, [*cells, holds] if fused else cells))
        return grid

    def _lines(self, each: _Pass) -> Iterator[tuple[str, str, float, str]]:
        ops = each.found.ops
        large = sum(each.share(each.seconds(op)) >= _LEAST_SHARE for op in ops[:_MOST_OPS])
        count = len(ops) if self._whole or len(ops) == large + 1 else large
        for op in ops[:count]:
            yield op.type, f"{op.calls:,.0f}", each.seconds(op), ", ".join(op.holds)
        if rest := ops[count:]:
            calls = f"{sum(op.calls for op in rest):,.0f}"
            yield counted(len(rest), "other kind"), calls, sum(map(each.seconds, rest)), ""
        idle = 1 - each.found.coverage
        if idle >= _LEAST_SHARE or self._whole:
            yield "between ops", "", max(idle, 0.0) * each.found.time.median, ""


def _verdict(slowest: _Pass) -> str:
    named, covered = [], 0.0
    for op in slowest.found.ops[:3]:
        share = slowest.share(slowest.seconds(op))
        holds = f" ({', '.join(op.holds[:3])})" if op.holds else ""
        named.append(f"{percent(share)} is {op.type}{holds}")
        if (covered := covered + share) >= _DOMINANT:
            break
    layer = slowest.layer
    if slowest.is_whole_phase:
        return f"Of the {layer.path} phase, {', '.join(named)}."
    return f"Of the {slowest.name} pass of {layer.path} ({layer.type}), {', '.join(named)}."
