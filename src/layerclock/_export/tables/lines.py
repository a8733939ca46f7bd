"""Choose, group and order the lines of a table."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from layerclock._analysis.costs import Cost, children_of, counts_in, counts_of, share, spread
from layerclock._export.text import ESTIMATE, counted, in_unit, percent, plus_minus
from layerclock._model.profile import COLUMNS, Profile, Row, Timing
from layerclock._model.records import PASSES, PHASES
from layerclock._runtime.selection import positive_or_none

SORTS = ("total", "forward", "backward")
_MOST_STEPS = 0.9


@dataclass(frozen=True)
class View:
    sort: str | None = None
    top: int | None = None
    depth: int | None = None
    by_type: bool = False

    @classmethod
    def parse(cls, sort: str | None, top: int | None, depth: int | None, by_type: bool) -> View:
        if sort is not None and sort not in SORTS:
            raise ValueError(f"sort must be 'total', 'forward' or 'backward', not {sort!r}.")
        return cls(sort, positive_or_none("top", top), positive_or_none("depth", depth), by_type)

    @property
    def is_tree(self) -> bool:
        return self.sort is None and self.top is None and not self.by_type


class Cell(NamedTuple):
    value: float | None  # to sort by
    text: str


@dataclass(frozen=True)
class Line:
    label: str
    type: str = ""
    forward: Cost | None = None
    backward: Cost | None = None
    undivided: Cost | None = None  # time that belongs to neither pass
    host: Cost | None = None  # on a GPU, the time that the host took to queue all of it
    timing: Timing | None = None  # of all of it, for its spread
    branches: str = ""  # the lines of the tree to its left
    note: str | None = None
    is_remainder: bool = False
    counts: Mapping[str, int] = field(default_factory=dict)

    def weight(self, part: str | None = None) -> float:
        """That of one pass, or of everything."""
        parts = [getattr(self, part)] if part in PASSES else [self.forward, self.backward]
        return sum(cost.weight for cost in (*parts, self.undivided) if cost)


def cells_of(lines: Sequence[Line], profile: Profile, unit: float) -> dict[str, list[Cell]]:
    """The columns of figures in a table or a page, by heading."""

    def column(
        values: Iterable[Any], shown: Callable[[Any], str], missing: str = "-"
    ) -> list[Cell]:
        return [Cell(value, missing if value is None else shown(value)) for value in values]

    def times(*parts: str) -> list[Cell]:
        costs = (Cost.sum(getattr(line, part) for part in parts) for line in lines)
        return [
            Cell(cost.median, ESTIMATE * cost.is_estimate + in_unit(cost.median, unit))
            if cost
            else Cell(None, "-")
            for cost in costs
        ]

    columns = {each.title(): times(each) for each in PASSES}
    columns["Total"] = times(*PASSES, "undivided")
    for name in counts_in(profile):
        counts = (line.counts.get(name) for line in lines)
        columns[str(COLUMNS[name].heading)] = column(counts, "{:,}".format)
    if profile.step_host:
        columns["Host"] = times("host")
    columns["Spread"] = column((spread(line.timing) for line in lines), plus_minus, "")
    shares = (share(line.weight(), profile) or None for line in lines)
    return columns | {"Share": column(shares, percent, "")}


def line_of(row: Row, label: str, own: bool) -> Line:
    forward, backward, both, host = (
        (row.forward_self, row.backward_self, row._both_self, row._both_self_host)
        if own
        else (row.forward, row.backward, row._both, row._both_host)
    )
    calls = f" ×{row.calls:.3g}" if row.calls not in (0, 1) else ""
    costs = Cost.of(forward), Cost.of(backward)
    return Line(
        label + calls,
        row.type,
        *costs,
        host=Cost.of(host),
        timing=both,
        note=row.note,
        counts=counts_of(row),
    )


def _merged(label: str, type: str, lines: Sequence[Line]) -> Line:
    forward = Cost.sum(line.forward for line in lines)
    backward = Cost.sum(line.backward for line in lines)
    host = Cost.sum(line.host for line in lines)
    counts: Counter[str] = Counter()
    for line in lines:
        counts.update(line.counts)
    return Line(label, type, forward, backward, host=host, counts=counts)


def _shown_rows(profile: Profile, depth: int | None) -> list[Row]:
    return [row for row in profile.layers if depth is None or row.depth <= depth]


def tree_lines(profile: Profile, depth: int | None) -> Iterator[Line]:
    """A parent's line includes its children."""
    children = children_of(_shown_rows(profile, depth))

    def below(parent: str, trunk: str) -> Iterator[Line]:
        for row in children[parent]:
            last = row is children[parent][-1]
            twig, stem = ("", "") if not parent else ("└ ", "  ") if last else ("├ ", "│ ")
            label = row.path.removeprefix(f"{parent}/")
            yield replace(line_of(row, label, own=False), branches=trunk + twig)
            yield from below(row.path, trunk + stem)

    return below("", "")


def own_lines(profile: Profile, depth: int | None = None) -> list[tuple[Row, Line]]:
    """Lines that do not overlap: a parent's line holds only what its children's lines do not."""
    rows = _shown_rows(profile, depth)
    children = children_of(rows)

    def own_line(row: Row) -> Line:
        label = f"{row.path} (own)" if children[row.path] else row.path
        line = line_of(row, label, own=depth is None or row.depth < depth)
        return replace(line, counts=counts_of(row, children[row.path]))

    return [(row, own_line(row)) for row in rows]


def layer_lines(profile: Profile, view: View) -> list[Line]:
    if view.is_tree:
        return list(tree_lines(profile, view.depth))
    lines = [line for _, line in own_lines(profile, view.depth)]
    if view.by_type:
        types: dict[str, list[Line]] = {}
        for line in lines:
            types.setdefault(line.type, []).append(line)
        lines = [_merged(name, counted(len(each), "layer"), each) for name, each in types.items()]
    lines.sort(key=lambda line: line.weight(view.sort), reverse=True)
    if view.top is not None and (rest := lines[view.top :]):
        label = counted(len(rest), "other type" if view.by_type else "other layer")
        lines[view.top :] = [replace(_merged(label, "", rest), is_remainder=True)]
    return lines


def rest_lines(profile: Profile, view: View) -> list[Line]:
    """What the step holds besides the layers shown."""

    def host(phase: str | None) -> Cost | None:
        return Cost.of(profile._outside_host.get(phase))

    lines = []
    too_deep = children_of(profile.layers)[""] if view.depth else []
    if hidden := [line_of(row, "", False) for row in too_deep if row.depth > (view.depth or 0)]:
        lines.append(_merged("deeper layers", "", hidden))
    outside = [Cost.of(profile._outside.get(each)) for each in PASSES]
    if any(outside):
        forward, backward = outside
        both = profile._outside.get(None)
        line = Line("outside layers", "", forward, backward, host=host(None), timing=both)
        lines.append(replace(line, counts=counts_of(profile, children_of(profile.layers)[""])))
    lines += [
        Line(
            phase + _how_many_steps(timing, profile),
            undivided=Cost.of(timing),
            host=host(phase),
            timing=timing,
        )
        for phase in PHASES
        if phase not in PASSES and (timing := profile._outside.get(phase))
    ]
    return lines


def unowned_lines(profile: Profile) -> list[Line]:
    """It is a part of "other", which is the last of `rest_lines`."""
    timing = profile._unowned
    line = Line("no sure owner", undivided=Cost.of(timing), timing=timing, branches="└ ")
    return [line] if timing else []


def _how_many_steps(timing: Timing, profile: Profile) -> str:
    """Its median is of those steps alone, and its share is of all."""
    is_rare = timing.count < _MOST_STEPS * profile.step.count
    return f" ({counted(timing.count, 'step')})" if is_rare else ""
