"""The sentences about repeated blocks: what is added up, folded away, or out of line."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from layerclock._analysis.costs import share
from layerclock._analysis.groups import Group
from layerclock._analysis.outliers import outliers_in
from layerclock._export.text import counted, duration, percent
from layerclock._model.profile import Profile

_MOST_NAMED = 3


def named(group: Group) -> str:
    kind = f" ({group.type})"
    return group.label.removesuffix(kind) + f" ×{group.count:,}" * (group.count > 1) + kind


def added_up(groups: Sequence[Group]) -> str | None:
    count = max((each.count for each in groups), default=0)
    return f"×{count:,} adds up that many like layers." if count > 1 else None


def folded(idle: Collection[Group], profile: Profile) -> str | None:
    types = Counter(sorted(row.type for each in idle for row in each.rows))
    if not types:
        return None
    listed = [f"{count:,} {name}" for name, count in types.most_common(_MOST_NAMED)]
    listed += ["others"] * (len(types) > _MOST_NAMED)
    part = percent(share(sum(each.weight() for each in idle), profile))
    return (
        f"Folded away: {counted(types.total(), 'layer')} doing nothing ({', '.join(listed)}), "
        f"{part} of the step."
    )


def out_of_line(groups: Sequence[Group], profile: Profile) -> Iterator[str]:
    outliers = outliers_in(groups, profile)
    for row, seconds, usual, others in outliers[:_MOST_NAMED]:
        yield (
            f"Out of line: {row.path} takes {duration(seconds)}, where {others:,} others of the "
            f"same shapes take {duration(usual)}."
        )
    if more := outliers[_MOST_NAMED:]:
        yield f"{counted(len(more), 'more layer')} out of line, by less."
