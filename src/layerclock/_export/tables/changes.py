"""A comparison as a table."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import zip_longest

from rich.console import Console, ConsoleOptions, RenderableType
from rich.text import Text

from layerclock._export.tables.printing import Printable, new_grid
from layerclock._export.text import counted, duration, plain
from layerclock._model.comparison import Change, Comparison
from layerclock._model.records import PASSES

_MOST_LAYERS = 30
_MOST_NAMES = 10
_STYLES = {"slower": "red", "faster": "green", "noise": "dim"}


def _moved(change: Change) -> float:
    return abs(change._seconds)


class Changes(Printable):
    def __init__(self, comparison: Comparison) -> None:
        self._comparison = comparison

    def __rich_console__(self, _: Console, __: ConsoleOptions) -> Iterator[RenderableType]:
        comparison = self._comparison
        ranked = sorted(comparison.layers, key=lambda each: (each.within_noise, -_moved(each)))
        shown = {each.name for each in ranked[:_MOST_LAYERS]}
        grid = new_grid([""], ("Before", "After", "Change"))
        grid.add_column(no_wrap=True)
        layers = [each for each in comparison.layers if each.name in shown]
        for change in (comparison.step, *comparison.phases.values(), None, *layers):
            grid.add_row(*_cells(change) if change else ())
        yield grid
        if hidden := len(ranked) - len(shown):
            yield plain(f"{counted(hidden, 'layer')} with smaller changes not shown.", "dim")
        for label, paths in (("Added", comparison.added), ("Removed", comparison.removed)):
            if paths:
                yield plain(f"{label}: {_listed(paths)}")
        for warning in comparison.warnings:
            yield plain(f"Note: {warning}", "yellow")
        yield Text()
        yield plain(_verdict(comparison), "bold")


def _cells(change: Change) -> list[Text]:
    times = ("-" if each is None else duration(each) for each in (change.before, change.after))
    passes = [
        name
        for name, each in (("forward", change.forward), ("backward", change.backward))
        if each and each.verdict == change.verdict
    ]
    verdict = f"{change.verdict} {passes[0]}" if len(passes) == 1 else change.verdict
    verdict = "within noise" if change.within_noise else verdict
    fraction = "" if change.change is None else f"{change.change:+.0%}"
    return [*map(plain, (change.name, *times, fraction)), plain(verdict, _STYLES[change.verdict])]


def _listed(paths: Sequence[str]) -> str:
    more = len(paths) - _MOST_NAMES
    return ", ".join(paths[:_MOST_NAMES]) + (f" and {more:,} more" if more > 0 else "")


def _verdict(comparison: Comparison) -> str:
    if not comparison._is_conclusive:
        return "Too few steps were timed to tell a change from noise."
    step = comparison.step
    real = [each for each in comparison.layers if not each.within_noise]
    leaves = [  # parents come first
        each
        for each, after in zip_longest(real, real[1:])
        if not (after and after._depth > each._depth and after.name.startswith(f"{each.name}/"))
    ]
    phases = [each for each in comparison.phases.values() if not each.within_noise]
    # A pass is named only if no layer accounts for it.
    parts = leaves + [each for each in phases if not (leaves and each.name in PASSES)]
    if step.within_noise and not parts:
        return "No change is beyond noise."
    amount = "" if step.change is None else f"{abs(step.change):.0%} "
    sentence = "The step is " + (
        "within noise." if step.within_noise else f"{amount}{step.verdict}."
    )
    if largest := max(parts, key=_moved, default=None):
        by = duration(_moved(largest))
        among = " among what both have" if comparison.added or comparison.removed else ""
        sentence += f" The largest change{among} is in {largest.name}: {by} {largest.verdict}."
    return sentence
