"""The page's section on work: a roofline chart, and the layers that lose the most against it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from layerclock._analysis.headroom import Account, throughput
from layerclock._export.tables import cost_prose
from layerclock._export.tables.cost_tables import CostTables
from layerclock._export.text import duration, html_text, percent, scaled, size
from layerclock._model.profile import Profile
from layerclock._model.work import Roofline

_MOST_LISTED, _MOST_POINTS = 8, 200
_SMALLEST, _LARGEST = 8, 34  # pixels across a point
_LEAST_SHARE = 0.001  # of the step


class _Axis(NamedTuple):
    """It is logarithmic, and runs between two powers of ten."""

    low: int
    high: int

    @classmethod
    def around(cls, values: Sequence[float]) -> _Axis:
        low = math.floor(math.log10(min(values)) - 0.1)
        return cls(low, math.ceil(math.log10(max(values)) + 0.1))

    def percent(self, value: float) -> float:
        return 100 * (math.log10(value) - self.low) / (self.high - self.low)

    def ticks(self) -> list[float]:
        return [10.0**each for each in range(self.low, self.high + 1)]


def section(profile: Profile) -> Iterator[str]:
    if not (tables := CostTables.of(profile)):
        return
    yield "<section><h2>Work and efficiency</h2>"
    findings = filter(None, [*tables.findings(), cost_prose.warning(tables.costs)])
    yield from (f'<p class="finding">{html_text(each)}</p>' for each in findings)
    ranked = [(name, each) for name, each in tables.ranked if each.works]
    if roofline := tables.costs.roofline:
        yield '<div class="roofline">'
        yield from _chart(ranked, tables.step, roofline)
        yield from _ranking(ranked[:_MOST_LISTED])
        yield "</div>"
    yield f'<p class="aside">{html_text(tables.legend())}</p></section>'


def _chart(
    ranked: Sequence[tuple[str, Account]], step: Account, roofline: Roofline
) -> Iterator[str]:
    """Only the roofs are SVG, so that they stretch to any width and points and letters do not."""
    points = [
        (number, name, each, each.flops / each.bytes, throughput(each, None).flops)
        for number, (name, each) in enumerate(ranked[:_MOST_POINTS], 1)
        if each.flops and each.bytes and not each.uncounted
        if each.seconds > _LEAST_SHARE * step.seconds
    ]
    peak = roofline.peaks[0].flops
    memory, cache = roofline.bandwidths[-1].bytes, roofline.bandwidths[0].bytes
    across = _Axis.around([peak / cache / 2, 2 * peak / memory, *(x for *_, x, _ in points)])
    up = _Axis.around([peak, peak / 10, *(y for *_, y in points)])

    def roof(bandwidth: float) -> str:
        corners = (10.0**across.low, peak / bandwidth, 10.0**across.high)
        return " ".join(
            f"{across.percent(x):.2f},{100 - up.percent(min(peak, x * bandwidth)):.2f}"
            for x in corners
        )

    yield (
        '<figure><p class="axis">FLOP/s</p><div id="roofline"><svg viewBox="0 0 100 100" '
        'preserveAspectRatio="none" role="img" aria-label="Layers under the roofline">'
    )
    yield from (f'<path d="M{across.percent(x):.2f} 0V100"/>' for x in across.ticks())
    yield from (f'<path d="M0 {up.percent(y):.2f}H100"/>' for y in up.ticks())
    yield f'<polyline class="cache" points="{roof(cache)}"/>'
    yield f'<polyline points="{roof(memory)}"/></svg>'
    for x in across.ticks():
        yield f'<span class="x" style="left:{across.percent(x):.2f}%">{scaled(x)}</span>'
    for y in up.ticks():
        yield f'<span class="y" style="bottom:{up.percent(y):.2f}%">{scaled(y)}</span>'
    longest = max((each.seconds for _, _, each, *_ in points), default=1)
    for number, name, each, x, y in reversed(points):
        is_listed = number <= _MOST_LISTED
        pixels = max(_LARGEST * math.sqrt(each.seconds / longest), _SMALLEST * (1 + is_listed))
        tip = f"{name}: {scaled(each.flops, 'FLOP')}, {size(each.bytes)}, {duration(each.seconds)}"
        yield (
            f'<b class="point {each.bound}" title="{html_text(tip)}" style="--size:{pixels:.0f}px;'
            f'left:{across.percent(x):.2f}%;bottom:{up.percent(y):.2f}%">'
            f"{number if is_listed else ''}</b>"
        )
    yield (
        "</div><figcaption>FLOPs for each byte. The dashed roof is a cache's, and a larger point "
        "takes longer. A layer with no product has no point.</figcaption></figure>"
    )


def _ranking(ranked: Sequence[tuple[str, Account]]) -> Iterator[str]:
    yield "<ol>"
    for number, (name, each) in enumerate(ranked, 1):
        facts = [
            "cannot be counted" if each.lost is None else f"loses {duration(each.lost)}",
            each.efficiency and f"{percent(each.efficiency)} efficient",
            each.bound and not each.uncounted and f"bound by {each.bound}",
        ]
        said = html_text(" · ".join(fact for fact in facts if isinstance(fact, str)))
        yield (
            f'<li><b class="point {each.bound}">{number}</b>'
            f"<bdi>{html_text(name)}</bdi><small>{said}</small></li>"
        )
    yield "</ol>"
