"""A profile as one HTML page that needs nothing else. It reads whole without its script."""

from __future__ import annotations

import base64
import hashlib
from collections.abc import Iterator
from importlib import resources

from layerclock._analysis.costs import Cost, share
from layerclock._analysis.groups import groups_of
from layerclock._export import page_layers, page_roofline, page_run
from layerclock._export.tables import group_prose, prose, straggler
from layerclock._export.tables.verdict import verdict
from layerclock._export.text import ESTIMATE, duration, html_text, percent
from layerclock._export.trace import extent, steps_of
from layerclock._model.profile import Profile

_LEVEL_PIXELS = 24


def to_html(profile: Profile) -> str:
    style, script = (
        resources.files(__package__).joinpath(name).read_text("utf-8")
        for name in ("page.css", "page.js")
    )
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    title, steps = prose.header(profile)
    overview = _summary, page_run.section, _phases, _timeline
    parts = *overview, page_roofline.section, page_layers.section
    sections = [x for part in parts for x in part(profile)]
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
    groups, several = groups_of(profile), len(profile.replicas) > 1
    for sentence in (
        verdict(profile, groups),
        straggler.verdict(profile) if several else None,
    ):
        if sentence:
            yield f'<p class="verdict">{html_text(sentence)}</p>'
    for note in (*group_prose.out_of_line(groups, profile), *prose.warnings(profile)):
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
