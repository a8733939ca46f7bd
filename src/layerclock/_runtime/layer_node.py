"""One path in a model, and what has been seen of the layer there."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from layerclock._model.records import REGION


@dataclass(eq=False)
class LayerNode:
    """A region or a stage has one too. A node outlasts its layer, and does not keep it alive."""

    number: int
    name: str  # under which its parent holds it
    parent: LayerNode | None
    path: str = ""
    depth: int = 0
    timed: bool = False
    children: list[LayerNode] = field(default_factory=list)

    layer: Callable[[], Any] = lambda: None  # a weak reference
    layer_id: int = 0
    type: str = REGION
    is_leaf: bool = False
    removed: bool = False  # the model has no layer at this path any more
    replaced_at: int = 0  # when another layer last took over from one that ran, on the steady clock

    called: bool = False
    passed_through: bool = False  # a layer in it was called, and it was not
    strangers: set[str] = field(default_factory=set)  # types that it called, and nobody held
    output_shape: Any = None
    returns_input: bool = False
    caveat: str | None = None

    @property
    def is_region(self) -> bool:
        return not self.layer_id

    def ancestors(self) -> Iterator[LayerNode]:
        node = self.parent
        while node is not None:
            yield node
            node = node.parent

    def descendants(self) -> Iterator[LayerNode]:
        for child in list(self.children):
            yield child
            yield from child.descendants()

    def reached_from(self, caller: LayerNode) -> list[LayerNode]:
        """This node, after the containers that `caller` went through without calling them."""
        chain = [self]
        for above in self.ancestors():
            if above is caller:
                return chain[::-1]
            chain.append(above)
        return [self]

    def saw_output(self, shape: Any) -> None:
        self.output_shape = (
            shape if self.output_shape is None else _common(self.output_shape, shape)
        )


def _common(first: Any, second: Any) -> Any:
    """What two shapes, or tuples of shapes, agree on. A size that differs becomes None."""
    if first == second:
        return first
    if isinstance(first, tuple) and isinstance(second, tuple):
        return tuple(map(_common, first, second)) if len(first) == len(second) else first
    return None
