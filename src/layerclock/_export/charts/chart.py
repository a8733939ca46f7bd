"""A profile as a bar chart, above a chart of the run over time."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from layerclock._analysis.costs import half_iqr
from layerclock._analysis.groups import is_large
from layerclock._export.charts import drawing
from layerclock._export.charts.over_time import COLOURS, OverTime, over_time
from layerclock._export.tables import prose
from layerclock._export.tables.lines import Line, View, layer_lines, rest_lines
from layerclock._export.text import duration, printable, unit_for
from layerclock._model.profile import CHART_LAYERS, Profile

_COLOURS = {"forward": "#2f7ed8", "backward": "#e07424", "undivided": "#9aa3ad"}
_INK = "#30363d"
_LONGEST_LABEL = 48


def chart_of(profile: Profile, top: int | None = CHART_LAYERS) -> drawing.Chart:
    view = View.parse("total", top, None, False, is_large(profile))
    rest = sorted(rest_lines(profile, view), key=Line.weight, reverse=True)
    lines = [*layer_lines(profile, view), *rest]
    below = partial(_draw_run, run) if (run := over_time(profile)) else None
    return drawing.Chart((8, 1.5 + 0.26 * len(lines)), partial(_draw, profile, lines), below)


def _draw(profile: Profile, lines: Sequence[Line], ax: Any, as_text: bool) -> None:
    """A bar is a total over the number of steps, so it is as long as the table's share."""
    unit_name, unit = unit_for(profile.step.median)
    places, ends = range(len(lines)), [0.0] * len(lines)
    for part, colour in _COLOURS.items():
        costs = [None if line.is_remainder else getattr(line, part) for line in lines]
        widths = [cost.weight / profile.step.count / unit if cost else 0.0 for cost in costs]
        if any(costs):
            label = "rest of the step" if part == "undivided" else part
            ax.barh(places, widths, 0.7, ends, color=colour, label=label)
        ends = [end + width for end, width in zip(ends, widths, strict=True)]
    for place, (line, end) in enumerate(zip(lines, ends, strict=True)):
        if line.is_remainder:  # its bar would dwarf the others
            together = duration(line.weight() / profile.step.count)
            ax.text(0, place, f" {together} together", va="center", color="#626c78")
        elif seconds := half_iqr(line.timing):
            ax.errorbar(end, place, xerr=seconds / unit, color=_INK, capsize=2, linewidth=1)

    texts = [*prose.header(profile), *(_shortened(line.label) for line in lines)]
    (title, subtitle, *labels), style = drawing.lettering(texts, as_text)
    ax.set_yticks(places, labels, **style)
    ax.set_title(f"{title}\n{subtitle}", loc="right", fontsize=9, **style)
    ax.set_xlabel(f"mean {unit_name} a step, ± half the interquartile range")
    ax.set(xlim=(0, None), ylim=(len(lines) - 0.4, -0.6), axisbelow=True)
    ax.grid(axis="x", color="#e4e7eb")
    ax.tick_params(left=False)
    ax.spines[["top", "right", "left"]].set_visible(False)
    ax.legend(loc="best", frameon=False)


def _draw_run(run: OverTime, ax: Any, as_text: bool) -> None:
    for name, low, high in run.bands:
        label = name if (high - low).max() > run.top / 100 else None
        colour = COLOURS.get(name, COLOURS["other"])
        ax.stairs(high, run.edges, baseline=low, fill=True, color=colour, label=label)
    names, style = drawing.lettering([_shortened(each.path) for each in run.shifts], as_text)
    for row, (shift, name) in enumerate(zip(run.shifts, names, strict=True)):
        ax.axvline(shift.step, color=_INK, linestyle="--", linewidth=1)
        side = "right" if shift.step > run.edges[-1] / 2 else "left"
        ax.text(shift.step, run.top * (0.9 - 0.1 * row), f" {name} ", ha=side, fontsize=8, **style)
    if stalls := [each.step for each in run.stalls]:
        ax.plot(
            stalls, [run.top] * len(stalls), "v", color=_INK, ms=4, label="stall", clip_on=False
        )
    ax.set(xlim=(run.edges[0], run.edges[-1]), ylim=(0, run.top))
    ax.set(xlabel="step", ylabel=f"mean {run.unit} a step")
    ax.spines[["top", "right"]].set_visible(False)
    ax.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=8)


def _shortened(label: str) -> str:
    text = printable(label)
    return text if len(text) <= _LONGEST_LABEL else f"…{text[1 - _LONGEST_LABEL :]}"
