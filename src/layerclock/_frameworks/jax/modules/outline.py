"""The outline of a model: its classes, names and sizes, with none of its arrays.

JAX hands a traced function a copy of the model, and Equinox's steps return a new one. So a model is
known by its outline, and that is what the runtime's tree of layers is made of. This is its anatomy.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from functools import cache
from typing import Any

from layerclock._runtime.layer_node import LayerNode
from layerclock._runtime.weights import Weight


class Part:
    """A module, or a list or dict of them."""

    kind: type

    def __init__(self) -> None:
        self.parts: dict[str, Part] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}  # of its own weights
        self.params = 0  # with those of its parts
        self.sizes: dict[
            Hashable, int
        ] = {}  # the bytes of each of those, by its place in the model
        self.has_unsure_copy = False  # one that might as well be of another part has been called

    def members(self) -> Iterator[Part]:
        yield self
        for part in self.parts.values():
            yield from part.members()

    def at(self, path: tuple[str, ...]) -> Part | None:
        part: Part | None = self
        for name in path:
            part = part.parts.get(name) if part else None
        return part

    def admits(self, copy: Part) -> bool:
        """Under `scan` and `vmap`, the weights of a copy lack their leading axes."""
        return (
            self.kind is copy.kind
            and self.shapes.keys() == copy.shapes.keys()
            and self.parts.keys() == copy.parts.keys()
            and all(_ends_with(shape, copy.shapes[name]) for name, shape in self.shapes.items())
            and all(part.admits(copy.parts[name]) for name, part in self.parts.items())
        )

    def become(self, other: Part) -> None:
        """Follow a model that has been changed in place. An unchanged layer keeps its part."""
        for name, new in other.parts.items():
            if (old := self.parts.get(name)) and (old.kind, old.shapes) == (new.kind, new.shapes):
                old.become(new)
                other.parts[name] = old
        self.parts, self.shapes = other.parts, other.shapes
        self.params, self.sizes = other.params, other.sizes


def new_part(kind: type) -> Part:
    """A row's type is the name of its layer's class."""
    part = _class_named(kind.__name__)()
    part.kind = kind
    return part


@cache
def _class_named(name: str) -> type[Part]:
    return type(name, (Part,), {})


def _ends_with(shape: tuple[int, ...], end: tuple[int, ...]) -> bool:
    return shape[max(len(shape) - len(end), 0) :] == end


def name_of(model: Part) -> str:
    return model.kind.__name__


def is_built(model: Part) -> bool:
    """A Linen module makes its parts when it is called."""
    return bool(model.parts)


def named_parts(holder: Part) -> list[tuple[str, Any]]:
    return [(name.replace("/", "|"), part) for name, part in list(holder.parts.items())]


def still_holds(holder: Part | None, name: str, layer: Part) -> bool:
    return holder is not None and (holder.parts.get(name) is layer or "|" in name)


def is_leaf(_: Part) -> bool:
    return False


def count_params(holder: Part | None) -> int:
    return holder.params if holder else 0


def weights_in(holder: Part) -> list[Weight]:
    return [Weight.of(key, size, True) for key, size in holder.sizes.items()]


def caveat_for(node: LayerNode) -> str | None:
    if (part := node.layer()) and part.has_unsure_copy:
        return "a copy was called that cannot be told from its like: that time is the caller's"
    return None
