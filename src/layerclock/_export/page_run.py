"""The page's section on the run as a whole: its wall time, and a chart of it over time."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from layerclock._export.charts.over_time import COLOURS, OverTime, over_time
from layerclock._export.tables import run_prose
from layerclock._export.text import duration, html_text
from layerclock._model.profile import Profile
from layerclock._model.run import Shift, Stall

_WIDTH, _HEIGHT = 1000, 100


def section(profile: Profile) -> Iterator[str]:
    if not (run := profile._run):
        return
    facts = f"{duration(run.seconds)}, {run_prose.throughput(profile, run)}"
    yield f'<section><h2>Where the run goes <small>{facts}</small></h2><div class="split">'
    shares = run_prose.shares_of(run)
    for part, seconds, _ in shares:
        yield f'<i class="{part}" style="width:{seconds / (run.seconds or 1):.3%}"></i>'
    yield '</div><ul class="legend">'
    for part, seconds, share in shares:
        if share:
            label, amount = run_prose.label_of(part, profile), f"{duration(seconds)} · {share}%"
            yield f'<li><i class="{part}"></i>{label}<b>{amount}</b></li>'
    yield "</ul></section>"
    findings = [f'<p class="finding">{html_text(each)}</p>' for each in run_prose.findings(profile)]
    if (chart := over_time(profile)) or findings:
        yield "<section><h2>Over time</h2>"
        yield from (*(_chart(chart) if chart else ()), *findings, "</section>")


def _chart(chart: OverTime) -> Iterator[str]:
    """Only the areas are SVG, so that they stretch to any width and the letters do not."""
    first, last = chart.edges[0], chart.edges[-1]

    def across(step: int) -> float:
        return min(max((step - first) / (last - first or 1), 0), 1)

    top = float(f"{chart.top:.3g}")  # three digits, and no exponent
    yield (
        f'<p class="axis">{top:,g} {chart.unit} a step</p><div id="over-time">'
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" preserveAspectRatio="none" role="img" '
        'aria-label="The mean time of each phase over the run">'
    )
    xs = [_WIDTH * across(edge) for edge in chart.edges[1:]]
    for band in reversed(chart.bands):  # each covers the lower part of the one before
        ys = _HEIGHT * (1 - np.minimum(band.high / chart.top, 1))
        outline = "".join(f"V{y:.1f}H{x:.1f}" for x, y in zip(xs, ys, strict=True))
        yield (
            f'<path d="M0 {_HEIGHT}{outline}V{_HEIGHT}Z" fill="{_colour(band.name)}">'
            f"<title>{html_text(band.name)}</title></path>"
        )
    yield "</svg>"
    marks: list[tuple[str, Shift | Stall, str]] = [
        *(("shift", x, f"{duration(x.before)} to {duration(x.after)}") for x in chart.shifts),
        *(("stall", x, f"a stall of {duration(x.seconds)}") for x in chart.stalls),
    ]
    for kind, mark, what in marks:
        tip = html_text(f"{mark.path}, step {mark.step:,}: {what}")
        yield f'<b class="{kind}" style="left:{across(mark.step):.2%}" title="{tip}"></b>'
    yield f'</div><p class="axis"><span>step {first:,}</span><span>{last:,}</span></p>'
    yield '<ul class="legend">'
    for name, low, high in chart.bands:
        if (high - low).max() > chart.top / 100:
            yield f'<li><i style="--colour:{_colour(name)}"></i>{html_text(name)}</li>'
    yield "<li>┆ lasting change</li>" * bool(chart.shifts)
    yield "<li>▾ stall</li>" * bool(chart.stalls) + "</ul>"


def _colour(name: str) -> str:
    return COLOURS.get(name, COLOURS["other"])
