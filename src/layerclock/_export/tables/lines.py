"""Choose, group and order the lines of a table."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from layerclock._analysis.costs import Cost, children_of, counts_in, counts_of, share, spread
from layerclock._analysis.groups import Group, added, by_updates, groups_of, idle_groups, is_large
from layerclock._export.text import ESTIMATE, counted, in_unit, percent, plus_minus
from layerclock._model.profile import COLUMNS, Profile, Row, Timing
from layerclock._model.records import PASSES, PHASES
from layerclock._runtime.selection import positive_or_none

SORTS = ("total", "forward", "backward")
_MOST_STEPS = 0.9
_LEAST_SHARE = 0.02  # of the step, for a line that splits another
_LEAST_OWN = 0.05  # of a parent
_LONGEST_PREFIX = 20
_MOST_UPDATES = 3
_LEAST_UPDATE_OF_FEW = 0.1  # among a few layers, some always have most of the weights


@dataclass(frozen=True)
class View:
    sort: str | None = None
    top: int | None = None
    depth: int | None = None
    by_type: bool = False
    group: bool = False

    @classmethod
    def parse(
        cls, sort: str | None, top: int | None, depth: int | None, by_type: bool, group: bool
    ) -> View:
        if sort is not None and sort not in SORTS:
            raise ValueError(f"sort must be 'total', 'forward' or 'backward', not {sort!r}.")
        top, depth = positive_or_none("top", top), positive_or_none("depth", depth)
        return cls(sort, top, depth, by_type, bool(group))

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
    optimizer: Cost | None = None  # to update its weights, which is no part of its time
    timing: Timing | None = None  # of all of it, for its spread
    branches: str = ""  # the lines of the tree to its left
    note: str | None = None
    is_remainder: bool = False
    counts: Mapping[str, int] = field(default_factory=dict)
    rows: tuple[Row, ...] = ()  # those that it adds up
    own: bool = False  # it leaves out the layers in those rows
    path: str = ""  # of its row, or the pattern of its rows' paths
    level: int = 0  # in a tree

    def weight(self, part: str | None = None) -> float:
        """That of one pass, or of everything."""
        parts = [getattr(self, part)] if part in PASSES else [self.forward, self.backward]
        return sum(cost.weight for cost in (*parts, self.undivided) if cost)


def time_cell(cost: Cost | None, unit: float, missing: str = "-") -> Cell:
    if not cost:
        return Cell(None, missing)
    return Cell(cost.median, ESTIMATE * cost.is_estimate + in_unit(cost.median, unit))


def cells_of(lines: Sequence[Line], profile: Profile, unit: float) -> dict[str, list[Cell]]:
    """The columns of figures in a table or a page, by heading."""

    def column(
        values: Iterable[Any], shown: Callable[[Any], str], missing: str = "-"
    ) -> list[Cell]:
        return [Cell(value, missing if value is None else shown(value)) for value in values]

    def times(*parts: str) -> list[Cell]:
        costs = (Cost.sum(getattr(line, part) for part in parts) for line in lines)
        return [time_cell(cost, unit) for cost in costs]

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


def line_of(group: Group, label: str, profile: Profile, own: bool = False) -> Line:
    """With `own`, the line leaves out the layers in these."""
    rows, suffix = group.rows, "_self" * own
    forward, backward, both, host, optimizer = (
        added(rows, column, profile)
        for column in (
            f"forward{suffix}",
            f"backward{suffix}",
            f"_both{suffix}",
            f"_both{suffix}_host",
            "_optimizer_self" if own else "optimizer",
        )
    )
    counts: Counter[str] = Counter()
    for row in rows:
        counts.update(counts_of(row))
    for row in (row for child in group.children for row in child.rows if own):
        counts.subtract(counts_of(row))
    notes = Counter(row.note for row in rows if row.note)
    remarks = (
        note if n == len(rows) else f"{n} of {len(rows)}: {note}" for note, n in notes.items()
    )
    return Line(
        label,
        group.type,
        Cost.of(forward),
        Cost.of(backward),
        host=Cost.of(host),
        optimizer=Cost.of(optimizer),
        timing=both,
        note="; ".join(remarks) or None,
        counts=counts,
        rows=rows,
        own=own,
    )


def multiples(group: Group, grouped: bool) -> str:
    """What follows a name. Among groups "×" counts layers, so their calls are spelled out."""
    calls = {row.calls for row in group.rows if row.calls}
    how_often = f"{calls.pop():.3g}" if len(calls) == 1 and calls != {1} else ""
    if not grouped:
        return f" ×{how_often}" * bool(how_often)
    return f" ×{group.count:,}" * (group.count > 1) + f" ({how_often} calls)" * bool(how_often)


def _merged(label: str, type: str, lines: Sequence[Line]) -> Line:
    forward = Cost.sum(line.forward for line in lines)
    backward = Cost.sum(line.backward for line in lines)
    host = Cost.sum(line.host for line in lines)
    counts: Counter[str] = Counter()
    for line in lines:
        counts.update(line.counts)
    rows = tuple(row for line in lines for row in line.rows)
    own = all(line.own for line in lines)
    return Line(label, type, forward, backward, host=host, counts=counts, rows=rows, own=own)


class Outline:
    """The groups that a view shows, and those that it folds away because they do nothing."""

    def __init__(self, profile: Profile, view: View) -> None:
        self._profile, self.view = profile, view
        self.groups = groups_of(profile, view.group)
        within = [x for x in self.groups if view.depth is None or x.depth <= view.depth]
        self.idle = idle_groups(within, profile) if view.group and not view.by_type else set()
        self._shown = dict.fromkeys(each for each in within if each not in self.idle)

    def lines(self) -> list[Line]:
        view = self.view
        if view.is_tree:
            return list(self._tree([x for x in self._shown if not x.parent], 0, ""))
        lines = list(map(self._own_line, self._shown))
        if view.by_type:
            types: dict[str, list[Line]] = {}
            for line in lines:
                types.setdefault(line.type, []).append(line)
            lines = [
                _merged(name, counted(_layers_in(each), "layer"), each)
                for name, each in types.items()
            ]
        lines.sort(key=lambda line: line.weight(view.sort), reverse=True)
        if view.top is not None and (rest := lines[view.top :]):
            label = (
                counted(len(rest), "other type")
                if view.by_type
                else counted(_layers_in(rest), "other layer")
            )
            lines[view.top :] = [replace(_merged(label, "", rest), is_remainder=True)]
        return lines

    def _tree(
        self, groups: Sequence[Group], level: int, trunk: str, own: Line | None = None
    ) -> Iterator[Line]:
        """A parent's line includes its children. Its `own` time comes after them."""
        for group in groups:
            is_last = group is groups[-1] and not own
            twig, stem = ("", "") if not level else ("└ ", "  ") if is_last else ("├ ", "│ ")
            while self._is_only_a_list(group):
                (group,) = group.children
            label = self._name(group) + multiples(group, self.view.group)
            line = line_of(group, label, self._profile)
            yield replace(line, branches=trunk + twig, level=level, path=group.label)
            children = [each for each in group.children if each in self._shown]
            yield from self._tree(children, level + 1, trunk + stem, self._rest_of(group))
        if own:
            yield replace(own, branches=f"{trunk}└ ", level=level)

    def _is_only_a_list(self, group: Group) -> bool:
        """Its line would repeat that of its blocks."""
        blocks = group.children
        return (
            len(blocks) == 1
            and blocks[0].is_series
            and blocks[0] in self._shown
            and not self._rest_of(group)
        )

    def _name(self, group: Group) -> str:
        """Blocks and their parts are named from their list on, as `blocks/*/mlp`."""
        if not (parent := group.parent):
            return group.name
        if self._is_only_a_list(parent) or (group.is_series and group.name.startswith("*")):
            return f"{self._name(parent)}/{group.name}"
        if parent.is_series and len(above := self._name(parent)) <= _LONGEST_PREFIX:
            return f"{above}/{group.name}"
        return group.name

    def _rest_of(self, group: Group) -> Line | None:
        """The own time of a parent, if its children leave much unexplained."""
        least = max(_LEAST_SHARE * self._profile.step.total, _LEAST_OWN * group.weight())
        if not self._has_children(group) or group.weight("_both_self") <= least:
            return None
        line = line_of(group, "(own)", self._profile, own=True)
        return replace(line, type="", note=None, path=f"{group.label} (own)")

    def _has_children(self, group: Group) -> bool:
        return any(each in self._shown or each in self.idle for each in group.children)

    def _own_line(self, group: Group) -> Line:
        """These do not overlap: a parent's line holds only what its children's lines do not."""
        depth = self.view.depth
        label = (
            group.label + " (own)" * self._has_children(group) + multiples(group, self.view.group)
        )
        line = line_of(group, label, self._profile, own=depth is None or group.depth < depth)
        return replace(line, path=group.label)


def _layers_in(lines: Iterable[Line]) -> int:
    return sum(len(line.rows) for line in lines)


def layer_lines(profile: Profile, view: View) -> list[Line]:
    return Outline(profile, view).lines()


def rest_lines(profile: Profile, view: View, groups: Sequence[Group] = ()) -> list[Line]:
    """What the step holds besides the layers shown. The optimizer is split among `groups`."""

    def host(phase: str | None) -> Cost | None:
        return Cost.of(profile._outside_host.get(phase))

    lines = []
    top = [x for x in groups_of(profile, False) if not x.parent] if view.depth else []
    if hidden := [line_of(each, "", profile) for each in top if each.depth > (view.depth or 0)]:
        lines.append(_merged("deeper layers", "", hidden))
    outside = [Cost.of(profile._outside.get(each)) for each in PASSES]
    if any(outside):
        forward, backward = outside
        both = profile._outside.get(None)
        line = Line("outside layers", "", forward, backward, host=host(None), timing=both)
        lines.append(replace(line, counts=counts_of(profile, children_of(profile.layers)[""])))
    for phase in PHASES:
        if phase not in PASSES and (timing := profile._outside.get(phase)):
            label = phase + _how_many_steps(timing, profile)
            lines.append(Line(label, undivided=Cost.of(timing), host=host(phase), timing=timing))
            lines += _update_lines(profile, groups) if phase == "optimizer" else ()
    return lines


def _update_lines(profile: Profile, groups: Sequence[Group]) -> Iterator[Line]:
    """The layers whose weights take the optimizer longest."""
    least = _LEAST_SHARE if is_large(profile) else _LEAST_UPDATE_OF_FEW
    largest = [
        each
        for each in by_updates(groups)[:_MOST_UPDATES]
        if share(each.weight("_optimizer_self"), profile) >= least
    ]
    for group in largest:
        timing = added(group.rows, "_optimizer_self", profile)
        yield Line(
            group.label + f" ×{group.count:,}" * (group.count > 1),
            group.type,
            undivided=Cost.of(timing),
            timing=timing,
            branches="└ " if group is largest[-1] else "├ ",
            level=1,
        )


def unowned_lines(profile: Profile) -> list[Line]:
    """It is a part of "other", which is the last of `rest_lines`."""
    timing = profile._unowned
    line = Line("no sure owner", undivided=Cost.of(timing), timing=timing, branches="└ ")
    return [line] if timing else []


def _how_many_steps(timing: Timing, profile: Profile) -> str:
    """Its median is of those steps alone, and its share is of all."""
    is_rare = timing.count < _MOST_STEPS * profile.step.count
    return f" ({counted(timing.count, 'step')})" if is_rare else ""
