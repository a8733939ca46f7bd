"""A program as its framework handed it to XLA."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, TypeAlias

from layerclock._runtime.kernels import Group
from layerclock._runtime.positions import Positions, enter
from layerclock._runtime.scopes import Scope
from layerclock._runtime.session import Replica
from layerclock._runtime.stamps import stamps_for_move

LABEL = re.compile(r"--lc(\d+)")


def label(op: int) -> str:
    """What to append to the name of an op. XLA sorts ops by name, and this keeps their order."""
    return f"--lc{op}"


def labelled_op(name: str) -> int | None:
    """The name of an op in a called function follows that of the call."""
    found = LABEL.findall(name)
    return int(found[-1]) if found else None


# A view, such as a reshape, may need no kernel. A cut is a slice or a concatenation.
OpKind: TypeAlias = Literal["product", "view", "cut", "other"]


class SourceOp(NamedTuple):
    group: int
    inputs: tuple[int, ...]  # the ops whose results it reads
    kind: OpKind
    elements: float  # of its result, roughly


class Body(NamedTuple):
    """The whole program, or a loop's body or a branch in which layers are called."""

    outside: Positions
    caller: int | None = None  # the op


@dataclass
class Source:
    """A body's groups come straight after that of its caller."""

    has_thread_id: bool  # as its last parameter
    ops: list[SourceOp] = field(default_factory=list)
    groups: list[Group] = field(default_factory=list)
    bodies: list[Body] = field(default_factory=list)
    body_of_group: list[int] = field(default_factory=list)
    apart: bool = False  # it has barriers between its layers
    # If one program runs on all replicas: the ordinal of each one's device, and the groups that pay
    # for collectives, one after the ops of each step and of each body.
    devices: Mapping[Replica, int] | None = None
    reducing_groups: list[int] = field(default_factory=list)

    def drop_bystanders(self) -> None:
        """Nothing may be written on the timeline of a replica that runs none of this."""
        outside = self.bodies[0].outside
        moving = {r for group in self.groups for r in stamps_for_move(outside, group.positions)}

        def kept(positions: Positions) -> Positions:
            return {replica: at for replica, at in positions.items() if replica in moving}

        self.groups = [each._replace(positions=kept(each.positions)) for each in self.groups]
        self.bodies = [each._replace(outside=kept(each.outside)) for each in self.bodies]

    def with_scopes(self, scopes: Mapping[int, Scope]) -> Source:
        """These ops, by their numbers, go into one more scope. Its group follows their own."""
        added: dict[int, dict[Scope, None]] = {}
        for op, scope in scopes.items():
            added.setdefault(self.ops[op].group, {})[scope] = None
        made = replace(self, groups=[], body_of_group=[])
        indices: dict[tuple[int, Scope | None], int] = {}
        for index, group in enumerate(self.groups):
            inner = [(x, Group(enter(group.positions, x))) for x in added.get(index, ())]
            for key, each in [(None, group), *inner]:
                indices[index, key] = len(made.groups)
                made.groups.append(each)
                made.body_of_group.append(self.body_of_group[index])
        made.ops = [
            x._replace(group=indices[x.group, scopes.get(n)]) for n, x in enumerate(self.ops)
        ]
        made.reducing_groups = [indices[each, None] for each in self.reducing_groups]
        return made

    def add_caveat(self, group: int, caveat: str) -> None:
        for position in self.groups[group].positions.values():
            if position.attribution.row is not None:
                position.attribution.row.caveat = caveat

    def bodies_around(self, op: int | None) -> Iterator[int]:
        """Innermost first."""
        while op is not None:
            yield (body := self.body_of_group[self.ops[op].group])
            op = self.bodies[body].caller
