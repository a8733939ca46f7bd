"""A comparison as a table."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import zip_longest

from rich.console import Console, ConsoleOptions, RenderableType
from rich.text import Text

from layerclock._export.tables.printing import Printable, new_grid
from layerclock._export.text import counted, duration, plain
from layerclock._model.comparison import Change, Comparison
from layerclock._model.records import PASSES
from layerclock._model.run import OUTSIDE_STEP

_MOST_LAYERS = 30
_MOST_NAMES = 10
_LEAST_PART = 0.01  # of the run
_NOTABLE = 0.1
_PART_NAMES = {"steady": "steady steps"} | {str(part): name for part, name in OUTSIDE_STEP.items()}
_UNDECIDED = (
    "Undecided: the machine was not the same, so a regression can be neither shown nor ruled out. "
    "Run both sides again on one quiet machine, best several times each."
)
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
        parts = _shown_parts(comparison)
        steps = (comparison.step, *comparison.phases.values(), None) * comparison._steps_are_alike
        for change in (*steps, *layers, *parts):
            grid.add_row(*_cells(change, comparison._machine_differs) if change else ())
        yield grid
        yield plain(_legend(comparison), "dim")
        if hidden := len(ranked) - len(shown):
            yield plain(f"{counted(hidden, 'layer')} with smaller changes not shown.", "dim")
        for label, paths in (("Added", comparison.added), ("Removed", comparison.removed)):
            if paths:
                yield plain(f"{label}: {_listed(paths)}")
        for warning in comparison.warnings:
            yield plain(f"Note: {warning}", "yellow")
        yield Text()
        yield plain(_verdict(comparison), "bold")


def _named(part: Change) -> Change:
    return replace(part, name=_PART_NAMES.get(part.name, part.name))


def _shown_parts(comparison: Comparison) -> list[Change | None]:
    if not (run := comparison.parts.get("run")):
        return []
    least = _LEAST_PART * max(run.before or 0, run.after or 0)
    parts = comparison.parts.values()
    return [None, *(_named(x) for x in parts if max(x.before or 0, x.after or 0) >= least)]


def _legend(comparison: Comparison) -> str:
    unit = "sample" if comparison._per_sample else "step"
    means = ", and means for the run, which leaves compiling out" * bool(comparison.parts)
    before, after = comparison._runs
    runs = f" They are of {counted(before, 'run')} before and {after} after." * (before + after > 2)
    return f"Times are per {unit}: medians{means}.{runs}"


def _cells(change: Change, machine_differs: bool) -> list[Text]:
    times = ("-" if each is None else duration(each) for each in (change.before, change.after))
    passes = [
        name
        for name, each in (("forward", change.forward), ("backward", change.backward))
        if each and each.verdict == change.verdict
    ]
    verdict = f"{change.verdict} {passes[0]}" if len(passes) == 1 else change.verdict
    if change.within_noise:
        verdict = "undecided" if machine_differs and change._is_undecided else "within noise"
    fraction = "" if change.change is None else f"{change.change:+.0%}"
    return [*map(plain, (change.name, *times, fraction)), plain(verdict, _STYLES[change.verdict])]


def _listed(paths: Sequence[str]) -> str:
    more = len(paths) - _MOST_NAMES
    return ", ".join(paths[:_MOST_NAMES]) + (f" and {more:,} more" if more > 0 else "")


def _verdict(comparison: Comparison) -> str:
    if not comparison._is_conclusive:
        return "Too few steps were timed to tell a change from noise."
    sentences = [_on_the_step(comparison), _on_the_run(comparison)]
    if not comparison.regressions() and comparison._may_hide(_NOTABLE):
        sentences.append(_UNDECIDED)
    if any(sentences):
        return " ".join(filter(None, sentences))
    if comparison._steps_are_alike and (change := comparison.step.change or 0) > _NOTABLE:
        return (
            f"The step takes {change:.0%} longer, but these runs are too noisy to decide. Run more "
            "steps, or several runs on each side. No change is beyond noise."
        )
    return "No change is beyond noise."


def _on_the_run(comparison: Comparison) -> str | None:
    """The steady steps are named only if their median does not show their change."""
    skipped = {"run", "steady"} if not comparison.step.within_noise else {"run"}
    real = [x for name, x in comparison.parts.items() if name not in skipped and not x.within_noise]
    if not (largest := max(real, key=_moved, default=None)):
        return None
    run, name = comparison.parts["run"], _named(largest).name
    way = "more" if largest.verdict == "slower" else "less"
    by = f"{duration(_moved(largest))} {way} a {'sample' if comparison._per_sample else 'step'}"
    if run.within_noise or run.change is None or largest.name == "compiling":
        return f"Over the whole run, {name}: {by}."
    return f"The whole run is {abs(run.change):.0%} {run.verdict}, with {name} at {by}."


def _on_the_step(comparison: Comparison) -> str | None:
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
        return None
    amount = "" if step.change is None else f"{abs(step.change):.0%} "
    sentence = "The step is " + (
        "within noise." if step.within_noise else f"{amount}{step.verdict}."
    )
    sentence *= comparison._steps_are_alike
    if largest := max(parts, key=_moved, default=None):
        by = duration(_moved(largest))
        among = " among what both have" if comparison.added or comparison.removed else ""
        sentence += f" The largest change{among} is in {largest.name}: {by} {largest.verdict}."
    return sentence.strip()
