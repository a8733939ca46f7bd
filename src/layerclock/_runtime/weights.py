"""Whose each weight of a model is, and the memory that comes with it."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

from layerclock._model.work import Memory
from layerclock._runtime.layer_node import LayerNode


class Weight(NamedTuple):
    key: Hashable  # the same in all layers that share it
    memory: Memory

    @classmethod
    def of(cls, key: Hashable, size: int, is_trained: bool) -> Weight:
        return cls(key, Memory(size, size * is_trained))


def bytes_of(shape: Iterable[int | None], dtype: Any) -> int:
    """For a data type of any framework. Their names start with their bits, as "float8_e5m2"."""
    bits = re.search(r"\d+", str(getattr(dtype, "name", dtype)))
    return math.prod(size or 0 for size in shape) * (int(bits[0]) if bits else 8) // 8


def holders(
    root: LayerNode, weights_in: Callable[[Any], Iterable[Weight]]
) -> dict[Hashable, tuple[LayerNode, Memory]]:
    """By a weight's key, the innermost layer that holds it. Of several, the first."""
    found: dict[Hashable, tuple[LayerNode, Memory]] = {}

    def visit(node: LayerNode) -> None:
        if not node.removed and (layer := node.layer()) is not None:
            for child in list(node.children):
                visit(child)
            for key, memory in weights_in(layer):
                found.setdefault(key, (node, memory))

    visit(root)
    return found


def memory_by_row(weights: Iterable[tuple[LayerNode, Memory]]) -> dict[int | None, Memory]:
    """The weights of a layer that is not timed go to the nearest row above it, or to None."""
    parts: dict[int | None, list[Memory]] = {}
    for node, memory in weights:
        row = next((each.number for each in (node, *node.ancestors()) if each.timed), None)
        parts.setdefault(row, []).append(memory)
    return {row: Memory.sum(each) for row, each in parts.items()}
