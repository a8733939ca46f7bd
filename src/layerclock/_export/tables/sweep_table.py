"""A sweep as a table."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from rich.console import Console, ConsoleOptions, RenderableType
from rich.text import Text

from layerclock._analysis.costs import spread
from layerclock._export.tables.printing import Printable, new_grid
from layerclock._export.tables.prose import EXECUTION_NAMES
from layerclock._export.text import dimensions, in_unit, plain, plus_minus, unit_for
from layerclock._model.sweep import Point, Sweep


def label(value: Any) -> str:
    """An axis's value in a few characters."""
    if hasattr(value, "shape") and value.shape:
        return f"tensor {dimensions(tuple(value.shape))}"
    if isinstance(value, list | tuple):
        sizes = all(isinstance(each, int | None) for each in value)
        return dimensions(tuple(value)) if sizes and value else ", ".join(map(label, value))
    return str(getattr(value, "__name__", value))


def seconds_of(point: Point, part: str = "total") -> float | None:
    passes = [part] if part != "total" else ["forward", "backward"]
    timings = [timing for each in passes if (timing := getattr(point.row, each, None))]
    return sum(timing.median for timing in timings) if timings else None


def unit_of(sweep: Sweep) -> tuple[str, float]:
    """Milliseconds as soon as a point takes one."""
    return unit_for(3 * max((seconds_of(point) or 0 for point in sweep), default=0))


def title(sweep: Sweep) -> str:
    """The name, and what all points have in common."""
    ran = [point for point in sweep.points if point.row]
    facts = [{point._facts[key] for point in ran} for key in ("mode", "execution", "device")]
    shared = [
        EXECUTION_NAMES.get(value, value) for each in facts if len(each) == 1 for value in each
    ]
    shapes = [point.input_shape for point in ran if point.input_shape]
    if len(set(map(len, shapes))) == 1:
        sizes = (str(each[0]) if len(set(each)) == 1 else "N" for each in zip(*shapes, strict=True))
        shared.append(f"input {'×'.join(sizes)}")
    return f"{sweep.name}: {', '.join(shared)}" if shared else sweep.name


class SweepTable(Printable):
    def __init__(self, sweep: Sweep) -> None:
        self._sweep = sweep

    def __rich_console__(self, _: Console, __: ConsoleOptions) -> Iterator[RenderableType]:
        sweep = self._sweep
        yield plain(title(sweep), "bold")
        yield Text()
        unit_name, unit = unit_of(sweep)
        notes = list(dict.fromkeys(filter(None, map(_note, sweep))))
        has_backward = any(seconds_of(point, "backward") for point in sweep)
        parts = ["forward", "backward", "total"] if has_backward else ["forward"]

        grid = new_grid(
            list(map(plain, sweep._axes)), (*map(str.title, parts), "Spread", "Params"), "right"
        )
        grid.add_column(no_wrap=True, style="yellow")
        for point in sweep:
            times = [seconds_of(point, part) for part in parts]
            cells = [*map(label, point.values.values())]
            cells += ["-" if seconds is None else in_unit(seconds, unit) for seconds in times]
            width = spread(point.row._both) if point.row else None
            cells.append("" if width is None else plus_minus(width))
            cells.append(f"{point.row.params:,}" if point.row else "")
            marks = ["failed" * bool(point.error), "noisy" * point.noisy]
            marks.append(f"[{notes.index(note) + 1}]" if (note := _note(point)) else "")
            grid.add_row(*map(plain, [*cells, " ".join(filter(None, marks))]))
        yield grid
        yield plain(f"Times are medians in {unit_name}.", "dim")
        for number, note in enumerate(notes, 1):
            yield plain(f"[{number}] {note}", "dim")
        if any(point.noisy for point in sweep):
            yield plain(
                "A noisy median may be more than 5% off. Raise budget to run longer.", "dim"
            )
        if sweep.interrupted:
            planned = math.prod(map(len, sweep._axes.values()))
            yield plain(
                f"Note: Interrupted, with {len(sweep.points)} of {planned} points.", "yellow"
            )


def _note(point: Point) -> str | None:
    return point.row.note if point.row else point.error
