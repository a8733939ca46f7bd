"""A profile as one HTML page that needs nothing else. It reads whole without its script."""

from __future__ import annotations

import base64
import hashlib
from collections.abc import Iterator
from importlib import resources

from layerclock._analysis.costs import Cost, children_of, share
from layerclock._analysis.groups import groups_of
from layerclock._export import page_run
from layerclock._export.tables import prose, straggler
from layerclock._export.tables.lines import Cell, Line, cells_of, line_of, multiples
from layerclock._export.tables.verdict import verdict
from layerclock._export.text import ESTIMATE, dimensions, duration, html_text, percent, unit_for
from layerclock._export.trace import extent, steps_of
from layerclock._model.profile import Profile, Row
from layerclock._model.records import PASSES

_OPEN_ROWS = 80  # a tree with more starts folded
_LEVEL_PIXELS = 24


def to_html(profile: Profile) -> str:
    style, script = (
        resources.files(__package__).joinpath(name).read_text("utf-8")
        for name in ("page.css", "page.js")
    )
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    title, steps = prose.header(profile)
    sections = [
        x
        for part in (_summary, page_run.section, _phases, _timeline, _layers)
        for x in part(profile)
    ]
    return "\n".join(
        [
            '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">',
            f'<meta http-equiv="Content-Security-Policy" content="{policy}">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f"<title>{html_text(profile.model)} · layerclock</title>",
            f"<style>{style}</style></head><body>",
            f"<header><h1>{html_text(profile.model)}</h1>",
            f"<p>{html_text(title.removeprefix(f'{profile.model}: '))}<br>",
            f"{html_text(steps)}</p></header>",
            *sections,
            f"<footer>Made by layerclock.</footer><script>{script}</script></body></html>\n",
        ]
    )


def _summary(profile: Profile) -> Iterator[str]:
    several = len(profile.replicas) > 1
    for sentence in (verdict(profile), straggler.verdict(profile) if several else None):
        if sentence:
            yield f'<p class="verdict">{html_text(sentence)}</p>'
    for note in prose.warnings(profile):
        yield f'<p class="warning">{html_text(note)}</p>'


def _phases(profile: Profile) -> Iterator[str]:
    costs = {phase: cost for phase, each in profile.phases.items() if (cost := Cost.of(each))}
    yield '<section><h2>Where the step goes</h2><div class="split">'
    total = sum(cost.weight for cost in costs.values()) or 1
    for phase, cost in costs.items():
        yield f'<i class="{phase}" style="width:{cost.weight / total:.3%}" title="{phase}"></i>'
    yield '</div><ul class="legend">'
    for phase, cost in costs.items():
        time = ESTIMATE * cost.is_estimate + duration(cost.median)
        amount = f"{time} · {html_text(percent(share(cost.weight, profile)))}"
        yield f'<li><i class="{phase}"></i>{phase}<b>{amount}</b></li>'
    calls = prose.step_kind(profile)
    remarks = filter(
        None, [prose.callbacks(profile), prose.unowned(profile), prose.overhead(profile), calls]
    )
    yield f'</ul><p class="aside">{html_text(" ".join(remarks))}</p></section>'


def _timeline(profile: Profile) -> Iterator[str]:
    """Of the latest steps, the one whose length is nearest to the median."""
    steps = steps_of(profile)
    if not steps:
        return
    events = min(
        steps,
        key=lambda step: abs(
            sum(e.end - e.start for e in step if not e.path) - profile.step.median
        ),
    )
    start, end = extent(events)
    length = end - start or 1.0
    names = {row.path: row.name for row in profile.layers}
    spans, open_until = [], [end]  # events come parents first
    for event in events:
        level = 0
        if event.path:
            while len(open_until) > 1 and open_until[-1] <= event.start:
                open_until.pop()
            level = len(open_until)
        open_until[level:] = [event.end]
        tip = f"{event.path} {event.phase}: {duration(event.end - event.start)}".strip()
        place = f"left:{(event.start - start) / length:.4%};top:{level * _LEVEL_PIXELS}px"
        label = f"<bdi>{html_text(names.get(event.path, event.path) or event.phase)}</bdi>"
        spans.append(
            (
                level,
                f'<span class="{event.phase}{" layer" * bool(level)}" title="{html_text(tip)}" '
                f'style="{place};width:{(event.end - event.start) / length:.4%}">{label}</span>',
            )
        )
    height = (max(level for level, _ in spans) + 1) * _LEVEL_PIXELS
    yield (
        f"<section><h2>One step <small>{duration(end - start)}</small><label>Zoom "
        '<input id="zoom" type="range" min="0" max="7" step="0.1" value="0"></label></h2>'
        f'<div class="scroll"><div id="timeline" style="height:{height}px">'
    )
    yield from (span for _, span in spans)
    yield "</div></div></section>"


def _layers(profile: Profile) -> Iterator[str]:
    unit_name, unit = unit_for(profile.step.median)
    children = children_of(profile.layers)
    lines = {x.label: line_of(x, multiples(x, False), profile) for x in groups_of(profile, False)}
    figures = cells_of(list(lines.values()), profile, unit)
    cells = dict(zip(lines, zip(*figures.values(), strict=True), strict=True))
    longest = max((line.weight() for line in lines.values()), default=0) or 1
    folded = len(profile.layers) > _OPEN_ROWS

    def below(parent: str, level: int) -> Iterator[str]:
        for row in children[parent]:
            line = lines[row.path]
            state = f' aria-expanded="{str(not folded).lower()}"' if children[row.path] else ""
            yield (
                f'<tr data-level="{level}" data-path="{html_text(row.path)}">'
                f'<th scope="row" style="--level:{level}" title="{html_text(row.path)}">'
                f"{_name(row, parent, line, state)}</th>"
                f"{_facts(row)}{''.join(map(_number, cells[row.path]))}{_bars(line, longest)}</tr>"
            )
            yield from below(row.path, level + 1)

    columns = ["Type", "Output", "Params", *figures]
    yield (
        f"<section><h2>Layers <small>{len(profile.layers):,}</small>"
        '<label><input id="filter" type="search" placeholder="Filter" aria-label="Filter"></label>'
        '</h2><div class="scroll"><table id="layers"><thead><tr>'
    )
    yield from (f'<th scope="col"><button>{name}</button></th>' for name in ("Layer", *columns))
    yield "<td></td></tr></thead><tbody>"
    yield from below("", 0)
    legend = f"Times are medians in {unit_name} a step, and a parent includes its children."
    remarks = [prose.clocks(profile), prose.estimates(profile), "Click a heading to sort."]
    legend = " ".join([legend, *filter(None, remarks)])
    yield f'</tbody></table></div><p class="aside">{html_text(legend)}</p></section>'


def _name(row: Row, parent: str, line: Line, state: str) -> str:
    name = f"<bdi>{html_text(row.path.removeprefix(f'{parent}/') + line.label)}</bdi>"
    remarks = "; ".join(filter(None, [prose.fused_with(row), row.note]))
    note = f"<small>{html_text(remarks)}</small>" if remarks else ""
    return f"<button{state}>{name}</button>{note}" if state else name + note


def _facts(row: Row) -> str:
    shape = row.output_shape
    several = shape and any(isinstance(each, tuple) for each in shape)
    output = "" if shape is None else f"{len(shape)} outputs" if several else dimensions(shape)  # type: ignore[arg-type]
    words = (f'<td class="word">{html_text(each)}</td>' for each in (row.type, output))
    return "".join(words) + _number(Cell(row.params, f"{row.params:,}" if row.params else ""))


def _number(cell: Cell) -> str:
    return (
        f'<td data-value="{-1 if cell.value is None else cell.value}">{html_text(cell.text)}</td>'
    )


def _bars(line: Line, longest: float) -> str:
    bars = (f'<i class="{p}" style="width:{line.weight(p) / longest:.2%}"></i>' for p in PASSES)
    return f'<td class="bars"><div>{"".join(bars)}</div></td>'
