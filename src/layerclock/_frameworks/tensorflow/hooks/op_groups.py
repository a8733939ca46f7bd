"""The label of an op: the stack of scopes under which it was made, and when."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field

from layerclock._runtime.scopes import Stack


@dataclass(eq=False, slots=True)
class OpGroup:
    """The ops made between two moves. Groups run in their `order`, as far as inputs allow."""

    stack: Stack
    order: tuple[int, ...]
    enters: bool = False  # the innermost scope starts here
    # The (op name, output index) of its results: a group with no ops has run if one is used.
    results: list[tuple[str, int]] = field(default_factory=list)
    serial: int = field(default_factory=itertools.count(1).__next__)

    @classmethod
    def next(cls, stack: Stack, within: tuple[int, ...], enters: bool = False) -> OpGroup:
        """A group that comes after all earlier ones whose order starts with `within`."""
        group = cls(stack, within, enters)
        group.order = (*within, group.serial)
        return group


NOWHERE = OpGroup((), (), serial=0)
