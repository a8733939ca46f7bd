"""A comparison as a table."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate

from rich.console import Console, ConsoleOptions, RenderableType
from rich.text import Text

from layerclock._export.tables import cost_changes
from layerclock._export.tables.printing import LayerName, Printable, new_grid
from layerclock._export.text import counted, duration, plain
from layerclock._model.comparison import Change, Comparison
from layerclock._model.records import PASSES
from layerclock._model.run import OUTSIDE_STEP

_MOST_LAYERS = 30
_MOST_NAMES = 10
_LEAST_PART = 0.01  # of the run, or of the step
_NOTABLE = 0.1
_STRIKING = 2  # times as long or as short
_MOST_OF_IT = 2 / 3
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
        listed = _layers(comparison)
        ranked = sorted(listed, key=lambda each: (each.within_noise, -_moved(each)))
        steady = {path for each in listed if each.within_noise for path in each._paths}
        notable = [each for each in ranked if not _is_clutter(each, comparison, steady)]
        shown = {each.name for each in notable[:_MOST_LAYERS]}
        grid = new_grid([""], ("Before", "After", "Change"))
        grid.add_column(no_wrap=True)
        layers = [each for each in listed if each.name in shown]
        parts, optimizer = _shown_parts(comparison), comparison.phases.get("optimizer")
        steps = (comparison.step, *comparison.phases.values(), None) * comparison._steps_are_alike
        for change in (*steps, *layers, *parts):
            grid.add_row(*_cells(change, comparison) if change else ())
            for update in comparison._updates if optimizer and change is optimizer else ():
                grid.add_row(*_cells(replace(update, name=f"  {update.name}"), comparison))
        yield grid
        yield plain(_legend(comparison), "dim")
        if hidden := len(comparison.layers) - len({path for x in layers for path in x._paths}):
            yield plain(f"{counted(hidden, 'layer')} with smaller changes not shown.", "dim")
        yield from cost_changes.describe(comparison._costs)
        for label, paths in (("Added", comparison.added), ("Removed", comparison.removed)):
            if paths:
                yield plain(f"{label}: {_listed(paths)}")
        for warning in comparison.warnings:
            yield plain(f"Note: {warning}", "yellow")
        yield Text()
        yield plain(_verdict(comparison), "bold")


def _layers(comparison: Comparison) -> list[Change]:
    """For a large model its groups, each followed by any layers that did not change with it."""
    layers, listed = {each.name: each for each in comparison.layers}, []
    for group in comparison._groups:
        listed.append(group)
        real = [layers[path] for path in group._paths if not layers[path].within_noise]
        if 2 * len(real) <= len(group._paths) and len(group._paths) > 1:
            listed += (x for x in real if group.within_noise or _stands_out(x, group))
    return listed or list(comparison.layers)


def _is_clutter(change: Change, comparison: Comparison, steady: set[str]) -> bool:
    """A large model has many layers that take next to no time, or little in a steady parent."""
    least = _NOTABLE if change._paths[0].rpartition("/")[0] in steady else _LEAST_PART
    is_small = max(change.before or 0, change.after or 0) < least * (comparison.step.after or 0)
    return bool(comparison._groups) and change.within_noise and is_small


def _stands_out(layer: Change, group: Change) -> bool:
    return layer.verdict != group.verdict or _moved(layer) * len(group._paths) >= 2 * _moved(group)


def _label(change: Change) -> str:
    return change.name + f" ×{len(change._paths):,}" * (len(change._paths) > 1)


def as_shown(change: Change, comparison: Comparison) -> str:
    """The name that the table has for it."""
    is_part = comparison.parts.get(change.name) is change
    return _named(change, comparison).name if is_part else change.name


def _named(part: Change, comparison: Comparison) -> Change:
    if part.name == "compiling":
        return replace(part, name=_warm_up(comparison))
    return replace(part, name=_PART_NAMES.get(part.name, part.name))


def _warm_up(comparison: Comparison) -> str:
    return "compiling" if comparison._is_compiled else "warm-up"


def _shown_parts(comparison: Comparison) -> list[Change | None]:
    if not (run := comparison.parts.get("run")):
        return []
    least = _LEAST_PART * max(run.before or 0, run.after or 0)
    parts = (x for x in comparison.parts.values() if max(x.before or 0, x.after or 0) >= least)
    return [None, *(_named(each, comparison) for each in parts)]


def _legend(comparison: Comparison) -> str:
    unit = "sample" if comparison._per_sample else "step"
    means = f", and means for the run, which leaves {_warm_up(comparison)} out"
    means *= bool(comparison.parts)
    before, after = comparison._runs
    runs = f" They are of {counted(before, 'run')} before and {after} after." * (before + after > 2)
    return f"Times are per {unit}: medians{means}.{runs}"


def _cells(change: Change, comparison: Comparison) -> list[RenderableType]:
    times = ("-" if each is None else duration(each) for each in (change.before, change.after))
    passes = [
        name
        for name, each in (("forward", change.forward), ("backward", change.backward))
        if each and each.verdict == change.verdict
    ]
    verdict = f"{change.verdict} {passes[0]}" if len(passes) == 1 else change.verdict
    if change.within_noise:
        verdict = _why_not(change, comparison)
    fraction = "" if change.change is None else f"{change.change:+.0%}"
    return [
        LayerName(_label(change)),
        *map(plain, (*times, fraction)),
        plain(verdict, _STYLES[change.verdict]),
    ]


def _why_not(change: Change, comparison: Comparison) -> str:
    """Why it does not count. Nobody takes "within noise" from a time that has doubled."""
    if comparison._machine_differs and change._is_undecided:
        return "undecided"
    if change.change is None or 1 / _STRIKING < 1 + change.change < _STRIKING:
        return "within noise"
    return "too small to count" if change._is_slight else "too noisy to tell"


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
    run, name = comparison.parts["run"], _named(largest, comparison).name
    way = "more" if largest.verdict == "slower" else "less"
    by = f"{duration(_moved(largest))} {way} a {'sample' if comparison._per_sample else 'step'}"
    if run.within_noise or run.change is None or largest.name == "compiling":
        return f"Over the whole run, {name}: {by}."
    return f"The whole run is {abs(run.change):.0%} {run.verdict}, with {name} at {by}."


def _on_the_step(comparison: Comparison) -> str | None:
    step = comparison.step
    leaves = _innermost([each for each in _layers(comparison) if not each.within_noise])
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
        sentence += f" The largest change{among} is in {_label(largest)}: {by} {largest.verdict}."
    return sentence.strip()


def _innermost(changes: Sequence[Change]) -> list[Change]:
    """Those with no change inside. A group yields only to what makes up most of its own."""
    within = defaultdict[str, list[Change]](list)
    for each in changes:
        for path in accumulate(each._paths[0].split("/"), "{}/{}".format):
            within[path].append(each)

    def explains(inner: Change, outer: Change) -> bool:
        is_smaller = inner._depth > outer._depth or len(inner._paths) < len(outer._paths)
        is_enough = len(outer._paths) == 1 or _moved(inner) >= _MOST_OF_IT * _moved(outer)
        return is_smaller and is_enough

    return [
        each
        for each in changes
        if not any(explains(inner, each) for path in each._paths for inner in within[path])
    ]
