"""The work and memory of several rows, and the time that they lose against the roofline."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from layerclock._analysis.costs import children_of
from layerclock._analysis.groups import in_both_passes
from layerclock._analysis.work import efficiency, least_seconds
from layerclock._model.profile import Profile, Row, Timing
from layerclock._model.work import Bound, Memory, Roofline, Work

EFFICIENT = 0.5  # good kernels on real shapes reach this much of the roofline
_WORTH_GAINING = 0.25  # of the largest loss


class Account(NamedTuple):
    """Of both passes of one step."""

    timing: Timing | None
    works: tuple[Work, ...]
    memory: Memory
    bound: Bound | None  # that of the passes that lose the most

    @property
    def seconds(self) -> float:
        return self.timing.median if self.timing else 0

    @property
    def uncounted(self) -> list[str]:
        return sorted({op for each in self.works for op in each.uncounted})

    @property
    def flops(self) -> int:
        """All of them only if nothing is `uncounted`."""
        return sum(each.flops for each in self.works)

    @property
    def bytes(self) -> int:
        return sum(each.bytes for each in self.works)

    @property
    def traffic(self) -> int:
        return sum(each.traffic for each in self.works)

    @property
    def ops(self) -> int:
        return sum(each.ops for each in self.works)

    @property
    def held(self) -> int:
        return self.memory.total

    @property
    def efficiency(self) -> float | None:
        return efficiency(self.works, self.seconds)

    @property
    def lost(self) -> float | None:
        least = least_seconds(self.works) if self.works else None
        return None if least is None else max(self.seconds - least, 0)

    @property
    def most_lost(self) -> float:
        """In all steps together. What cannot be counted may lose all of its time."""
        count = self.timing.count if self.timing else 0
        return count * (self.seconds if self.lost is None else self.lost)

    @property
    def most_gained(self) -> float:
        """The same, if it became as efficient as a good kernel."""
        efficiency = self.efficiency or 0
        return self.most_lost * (1 - efficiency / EFFICIENT) / (1 - min(efficiency, EFFICIENT))


def by_loss(lines: Iterable[tuple[str, Account]]) -> list[tuple[str, Account]]:
    """First comes the line with the most to gain. A large product loses much however it runs."""
    ranked = sorted(lines, key=lambda each: -each[1].most_lost)
    best = max(ranked, key=lambda each: each[1].most_gained, default=None)
    if best and best[1].most_gained >= _WORTH_GAINING * ranked[0][1].most_lost:
        ranked.sort(key=lambda each: each is not best)
    return ranked


class Accounts:
    def __init__(self, profile: Profile) -> None:
        self._profile, self._children = profile, children_of(profile.layers)

    def of(self, rows: Sequence[Row], own: bool) -> Account:
        """With `own`, without the layers in these rows."""
        family = list(rows)
        for row in () if own else family:
            family += self._children[row.path]
        passes = [
            (work, timing)
            for row in family
            for work, timing in (
                (row._forward_work, row.forward_self),
                (row._backward_work, row.backward_self),
            )
            if work
        ]
        lost = Counter[Bound]()
        for work, timing in passes:
            if work.bound and timing:
                lost[work.bound] += round(1e9 * max(timing.median - (work.least or 0), 0))
        return Account(
            in_both_passes(rows, own, self._profile),
            tuple(work for work, _ in passes),
            Memory.sum(row._memory for row in family if row._memory),
            max(lost, key=lost.__getitem__, default=None),
        )

    def of_step(self) -> Account:
        """With what lies outside the rows, such as the loss."""
        costs, inside = self._profile._costs, self.of(self._children[""], own=False)
        outside = [costs.work] if costs and costs.work else []
        memory = Memory.sum([inside.memory, costs.memory if costs else Memory()])
        return Account(self._profile.step, (*inside.works, *outside), memory, None)


class Throughput(NamedTuple):
    flops: float  # a second
    of_peak: float | None


def throughput(account: Account, roofline: Roofline | None) -> Throughput:
    flops = account.flops / (account.seconds or 1)
    return Throughput(flops, flops / roofline.peaks[0].flops if roofline else None)
