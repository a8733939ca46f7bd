"""Work out which layer of an instrumented model a copy of a module stands for.

A transformation such as `checkpoint` calls a copy of a block, and JAX reuses that trace for every
block of the same shape. So a label only says where its module lies within the copy. Which block the
copy is follows from the weights that each call is given.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from layerclock._frameworks.jax.labels import Label
from layerclock._frameworks.jax.modules.outline import Part
from layerclock._frameworks.jax.modules.reading import Path


@dataclass(eq=False)
class Copy:
    outline: Part
    model: Part | None = None  # the instrumented one, if it is a copy of all of that
    operands: tuple[Member, ...] = ()  # the modules of outer copies whose very weights it has
    is_traced: bool = True  # else its weights are constants, as those of another model are


class Member(NamedTuple):
    copy: Copy
    path: Path


@dataclass(eq=False)
class Operands(Label):
    """The modules whose weights are handed to a transformed function."""

    modules: tuple[Member, ...]


@dataclass(frozen=True, eq=False)
class Bindings:
    """What is known at one place in a program."""

    layers: Mapping[Copy, Part] = field(default_factory=dict)
    operands: tuple[Operands, ...] = ()  # innermost first
    caller: Part | None = None

    def given(self, operands: Operands) -> Bindings:
        return replace(self, operands=(operands, *self.operands))

    def resolve(self, member: Member) -> tuple[Bindings, Part | None]:
        """The bindings inside a call of `member`, and its layer. With None, it is no sure one."""
        copy = member.copy
        if (root := copy.model or self.layers.get(copy) or self._original_of(copy)) is None:
            return self, None
        layers = self.layers if copy in self.layers else {**self.layers, copy: root}
        layer = root.at(member.path)
        return Bindings(layers, self.operands, layer or self.caller), layer

    def _original_of(self, copy: Copy) -> Part | None:
        groups = [
            self._holders_of(each) for each in (copy.operands, *(x.modules for x in self.operands))
        ]
        # A copy with other arrays, such as one cast to another dtype, may still have only one like.
        if copy.is_traced and copy.outline.params and self.caller:
            groups.append(set(self.caller.members()) - {self.caller})
        for group in groups:
            fitting = [part for part in group if part.admits(copy.outline)]
            if len(fitting) == 1:
                return fitting[0]
            for member in (each for part in fitting for each in part.members()):
                member.has_unsure_copy = True
            if fitting:
                break
        return None

    def _holders_of(self, members: Iterable[Member]) -> set[Part]:
        """Their layers, and all that those lie in."""
        return {
            part
            for copy, path in members
            if (root := copy.model or self.layers.get(copy))
            for length in range(len(path) + 1)
            if (part := root.at(path[:length]))
        }
