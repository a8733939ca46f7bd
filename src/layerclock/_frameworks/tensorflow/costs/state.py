"""What a session remembers in order to decide which steps are counted."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from layerclock._model.records import Mode
from layerclock._runtime.scopes import Scope


class OpenCount(NamedTuple):
    """In the user's own loop, a count stays open until the next step begins."""

    publish: Callable[[], object]
    abandon: Callable[[], object]


@dataclass
class Counting:
    is_on: bool  # with `costs=True`, until a fault
    open: dict[Hashable, OpenCount] = field(default_factory=dict)
    pending_block: Scope | None = None  # a step block that has yet to call the model
    has_seen_block: bool = False
    void: Counter[Hashable] = field(default_factory=Counter)  # counts that were of no use, by kind
    # Of Keras's loops: the size of a batch, the id of the data, and those whose size has changed.
    batch_sizes: dict[Mode | None, int | None] = field(default_factory=dict)
    data: dict[Mode, int] = field(default_factory=dict)
    resized: set[Mode | None] = field(default_factory=set)
    changed: set[Mode | None] = field(default_factory=set)  # their step function is new
    # Of the latest count, by the key of a weight: those that were not frozen, and the bytes of
    # the gradients that are sparse.
    trained: set[Hashable] = field(default_factory=set)
    sparse_gradients: dict[Hashable, int] = field(default_factory=dict)
