"""Bring each layer's kernels together in a schedule for the CPU.

That runtime starts kernels as their inputs arrive, so the schedule only lays out memory, and XLA
lists independent kernels in turn. Markers would make that the order in which they run: one marker
for each kernel, and no overlap even of one layer's two gradients.
"""

from __future__ import annotations

import heapq
import math
import re
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

from layerclock._runtime.kernels import Group, Op

_MAY_HAVE_EFFECTS = re.compile(
    "rng|all-|reduce-scatter|collective|feed|send|recv|while|conditional|^call"
)


def in_source_order(
    computation: Any,
    schedule: Sequence[int],
    ops: Mapping[int, Sequence[Op]],
    groups: Sequence[Group],
) -> list[int]:
    """As far as operands allow. Whatever may have an effect keeps its order."""
    places = list(accumulate((a.payers != b.payers for a, b in pairwise(groups)), initial=0))
    instructions = {each.id: each for each in computation.instructions}
    needs = {x.id: {*x.operand_ids, *x.control_predecessor_ids} for x in instructions.values()}
    for earlier, later in pairwise(x for x in schedule if _may_have_effect(instructions[x])):
        needs[later].add(earlier)
    followers: dict[int, list[int]] = {each: [] for each in schedule}
    for each in schedule:
        for earlier in needs[each]:
            followers[earlier].append(each)

    ranks: dict[int, float] = {}
    for each in reversed(schedule):
        ranks[each] = min(
            [_rank_of(ops.get(each, ()), places), *map(ranks.__getitem__, followers[each])]
        )
    entries = {each: (ranks[each], index, each) for index, each in enumerate(schedule)}
    ready, order = sorted(entries[each] for each in schedule if not needs[each]), []
    while ready:
        order.append(done := heapq.heappop(ready)[-1])
        for each in followers[done]:
            needs[each].remove(done)
            if not needs[each]:
                heapq.heappush(ready, entries[each])
    return order


def _rank_of(ops: Sequence[Op], places: Sequence[int]) -> float:
    """That of its main payer. A shared kernel needs a marker anyway, so it comes after the rest."""
    owned = [(op.flops, op.bytes, places[op.group]) for op in ops if op.group is not None]
    is_shared = len({place for *_, place in owned}) > 1
    return max(owned)[-1] + is_shared / 2 if owned else math.inf


def _may_have_effect(instruction: Any) -> bool:
    return bool(
        instruction.custom_call_has_side_effect or _MAY_HAVE_EFFECTS.search(instruction.opcode)
    )
