"""A profile's rows with repeated blocks added up, as `blocks/*/mlp ×12`."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from layerclock._analysis.costs import children_of, counts_of, share
from layerclock._analysis.repeats import name_in, pattern, repeats_in
from layerclock._model.profile import Profile, Row, Timing
from layerclock._model.records import PASSES, REGION

MOST_LINES = 60  # a model with more rows is large: it is not taken in at a glance
_LEAST_REAL_SHARE = 0.01  # of the step
_OFF_OUTSIDE_TRAINING = re.compile(r"Dropout|DropPath|StochasticDepth")


@dataclass(eq=False)
class Group:
    """Rows that repeat one another, or one row that has no like.

    Every row is in one group, and none lies inside another of its group. So a group's figures are
    the sums of its rows', and the own figures of all groups add up to the model's.
    """

    label: str  # a pattern of the rows' paths, such as "blocks/*/mlp". No other group has it.
    name: str  # the end of that, below the parent's label
    rows: tuple[Row, ...]
    parent: Group | None = field(repr=False)
    children: list[Group] = field(default_factory=list, repr=False)
    is_series: bool = False  # some of its rows are siblings, as the blocks of a list are

    @property
    def count(self) -> int:
        return len(self.rows)

    @property
    def type(self) -> str:
        return self.rows[0].type

    @property
    def depth(self) -> int:
        return self.rows[0].depth

    def weight(self, column: str = "_both") -> float:
        """The seconds of all timed steps in one of `Row`'s timings."""
        return sum(timing.total for row in self.rows if (timing := getattr(row, column)))

    def walk(self) -> Iterator[Group]:
        """This group and all below it, parents first."""
        yield self
        for child in self.children:
            yield from child.walk()


def is_large(profile: Profile) -> bool:
    return len(profile.layers) > MOST_LINES


def groups_of(profile: Profile, group: bool | None = None) -> list[Group]:
    """Parents first, as the rows are. Unless `group`, each row is a group of its own.

    By default, the rows of a large model are grouped.
    """
    group = is_large(profile) if group is None else group
    children = children_of(profile.layers)
    parents = {row.path: parent for parent, rows in children.items() for row in rows}
    names = {row.path: name_in(parents[row.path], row) for row in profile.layers}

    def patterns(paths: Sequence[str]) -> list[str]:
        if not paths[0]:
            return []
        return [*patterns([parents[x] for x in paths]), pattern([names[x] for x in paths])]

    def below(parent: Group | None) -> Iterator[Group]:
        above = [row.path for row in parent.rows] if parent else [""]
        for rows in repeats_in(above, children) if group else ([x] for x in children[above[0]]):
            paths = [row.path for row in rows]
            parts = patterns(paths) if len(rows) > 1 else None
            label, name = ("/".join(parts), parts[-1]) if parts else (paths[0], names[paths[0]])
            is_series = len({parents[path] for path in paths}) < len(paths)
            found = Group(label, name, tuple(rows), parent, is_series=is_series)
            if parent:
                parent.children.append(found)
            yield found
            yield from below(found)

    groups = list(below(None))
    _tell_apart(groups)
    return groups


def _tell_apart(groups: Sequence[Group]) -> None:
    """The convolutions and the activations of one list have the same pattern."""
    namesakes = defaultdict[str, list[Group]](list)
    for each in groups:
        namesakes[each.label.replace("_*", "*") if each.count > 1 else each.label].append(each)
    for same in filter(lambda same: len(same) > 1, namesakes.values()):
        types = Counter(each.type for each in same)
        for number, each in enumerate(same, 1):
            tag = f" ({each.type})" if types[each.type] == 1 else f" #{number}"
            each.label += tag
            each.name += "" if each.children else tag  # a tree shows what a block holds


def added(rows: Iterable[Row], column: str, profile: Profile) -> Timing | None:
    """One of `Row`'s timings, for several rows together.

    Rows that ran in every step have their samples from the same steps, so the sum has a median
    and a spread of its own. Of any others, the medians are added.
    """
    timings: list[Timing] = [timing for row in rows if (timing := getattr(row, column))]
    if len(timings) < 2:
        return timings[0] if timings else None
    count, total = max(x.count for x in timings), sum(x.total for x in timings)
    estimated = sum(x._estimated for x in timings)
    median, p95, least, most = (
        sum(getattr(x, name) * x.count / count for x in timings)
        for name in ("median", "p95", "min", "max")
    )
    samples: list[float] = []
    step = profile.step
    if step.samples and all(
        (x.count, len(x.samples)) == (step.count, len(step.samples)) for x in timings
    ):
        samples = np.sum([x.samples for x in timings], axis=0).tolist()
        median, p95 = np.quantile(samples, [0.5, 0.95]).tolist()
    return Timing(count, total, total / count, median, p95, least, most, tuple(samples), estimated)


def in_both_passes(rows: Sequence[Row], own: bool, profile: Profile) -> Timing | None:
    """Its median is the table's total, which is the sum of the passes' medians."""
    both, *passes = (added(rows, x + "_self" * own, profile) for x in ("_both", *PASSES))
    return both and replace(both, median=sum(each.median for each in passes if each))


def idle_groups(groups: Sequence[Group], profile: Profile) -> set[Group]:
    """The layers that do nothing, such as `Identity` or a dropout of rate 0."""
    has_gradients = any(row.backward for row in profile.layers)

    def is_idle(row: Row) -> bool:
        if row.backward or row.params or row.type == REGION or any(counts_of(row).values()):
            return False
        if not row.forward or row.type == "Identity":
            return True
        # A layer that works in place returns its input too, and only its backward pass tells.
        if row._returns_input and (has_gradients or profile.execution != "eager"):
            return True
        return profile.mode != "train" and bool(_OFF_OUTSIDE_TRAINING.search(row.type))

    return {
        each
        for each in groups
        if not each.children
        and all(map(is_idle, each.rows))
        and share(each.weight(), profile) < _LEAST_REAL_SHARE
    }


def by_updates(groups: Sequence[Group]) -> list[Group]:
    """Those whose own weights the optimizer updates, by the time that it takes for that."""
    updated = [each for each in groups if each.weight("_optimizer_self")]
    return sorted(updated, key=lambda each: -each.weight("_optimizer_self"))
