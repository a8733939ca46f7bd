"""A profile as a bar chart."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from layerclock._export.charts import drawing
from layerclock._export.tables import prose
from layerclock._export.tables.lines import Line, View, layer_lines, rest_lines
from layerclock._export.text import duration, printable, unit_for
from layerclock._model.profile import CHART_LAYERS, Profile

_COLOURS = {"forward": "#2f7ed8", "backward": "#e07424", "undivided": "#9aa3ad"}
_LONGEST_LABEL = 48


def chart_of(profile: Profile, top: int | None = CHART_LAYERS) -> drawing.Chart:
    view = View.parse("total", top, None, False)
    rest = sorted(rest_lines(profile, view), key=Line.weight, reverse=True)
    lines = [*layer_lines(profile, view), *rest]
    return drawing.Chart((8, 1.5 + 0.26 * len(lines)), partial(_draw, profile, lines))


def _draw(profile: Profile, lines: Sequence[Line], ax: Any, as_text: bool) -> None:
    """A bar is a median times the share of steps in which it ran, so the order is the table's."""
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
        elif line.spread:
            ax.errorbar(end, place, xerr=end * line.spread, color="#30363d", capsize=2, linewidth=1)

    texts = [*prose.header(profile), *(_shortened(line.label) for line in lines)]
    (title, subtitle, *labels), style = drawing.lettering(texts, as_text)
    ax.set_yticks(places, labels, **style)
    ax.set_title(f"{title}\n{subtitle}", loc="right", fontsize=9, **style)
    ax.set_xlabel(f"median {unit_name} a step, ± half the interquartile range")
    ax.set(xlim=(0, None), ylim=(len(lines) - 0.4, -0.6), axisbelow=True)
    ax.grid(axis="x", color="#e4e7eb")
    ax.tick_params(left=False)
    ax.spines[["top", "right", "left"]].set_visible(False)
    ax.legend(loc="best", frameon=False)


def _shortened(label: str) -> str:
    text = printable(label)
    return text if len(text) <= _LONGEST_LABEL else f"…{text[1 - _LONGEST_LABEL :]}"
