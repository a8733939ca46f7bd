"""The steps of a model whose ops have been counted, and when another is worth counting."""

from __future__ import annotations

import time
from collections.abc import Hashable

from layerclock._analysis.ledger import Count

_BUDGET = 0.003  # of the time since the first count
_MOST = 64


class Counts:
    """A step is counted once for each kind and shape of batch, and never timed."""

    def __init__(self) -> None:
        self._counts: dict[tuple[Hashable, Hashable], Count] = {}
        self._due: dict[Hashable, float] = {}  # by kind, when the next shape may be counted

    def wants(self, kind: Hashable, shapes: Hashable) -> bool:
        """`kind` tells apart steps that run other ops, as training and evaluation do."""
        if kind not in self._due:
            return True
        is_new = (kind, shapes) not in self._counts and len(self._counts) < _MOST
        return is_new and time.monotonic() >= self._due[kind]

    def add(self, kind: Hashable, shapes: Hashable, count: Count, seconds: float = 0) -> None:
        """`seconds` is what counting has added to the step."""
        self._counts[kind, shapes] = count
        self._due[kind] = time.monotonic() + seconds / _BUDGET

    def all(self) -> list[Count]:
        return list(self._counts.values())

    def clear(self) -> None:
        self._counts, self._due = {}, {}
