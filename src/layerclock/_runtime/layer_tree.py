"""The layers that a model holds, found as they appear."""

from __future__ import annotations

import threading
import weakref
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

from layerclock._analysis.snapshot import LayerFacts
from layerclock._model.records import REGION
from layerclock._runtime.selection import Selection


@dataclass(eq=False)
class LayerNode:
    """A layer, a region or a stage. It does not keep the layer alive."""

    layer: weakref.ref[Any]
    number: int
    is_leaf: bool
    name: str
    parent: LayerNode | None = None
    path: str = ""
    timed: bool = False
    called: bool = False
    children: dict[str, LayerNode] = field(default_factory=dict)
    output_shape: Any = None
    caveat: str | None = None

    def ancestors(self) -> Iterator[LayerNode]:
        node = self.parent
        while node is not None:
            yield node
            node = node.parent

    def descendants(self) -> Iterator[LayerNode]:
        for child in list(self.children.values()):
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


@dataclass(eq=False)
class _Region:
    """What the node of a region refers to, in place of a layer."""


class Anatomy(Protocol):
    """What a framework knows of its layers."""

    def name_of(self, model: Any, /) -> str: ...
    def is_built(self, model: Any, /) -> bool: ...
    def named_parts(self, holder: Any, /) -> list[tuple[str, Any]]: ...
    def is_leaf(self, layer: Any, /) -> bool: ...
    def count_params(self, holder: Any, /) -> int: ...
    def caveat_for(self, node: LayerNode, /) -> str | None: ...


class LayerTree:
    def __init__(self, model: Any, selection: Selection, anatomy: Anatomy) -> None:
        self._selection, self._anatomy = selection, anatomy
        self._growing = threading.RLock()  # `report` may run beside training
        self._nodes: list[LayerNode] = []
        self._by_id: dict[int, LayerNode] = {}
        self._regions: dict[tuple[LayerNode, str], tuple[LayerNode, _Region]] = {}
        self.root = self._add("", model)
        self.grow(self.root)

    def find(self, layer: Any, caller: LayerNode) -> LayerNode | None:
        """The node of a layer that `caller` calls; None if the model does not hold that layer."""
        node = self.node_of(layer)
        if node is None:  # perhaps made in build(), or perhaps made anew for each call
            for owner in (caller, *caller.ancestors()):
                self.grow(owner, everywhere=False)
            node = self.node_of(layer)
        if node is not None and not node.called:
            with self._growing:
                node.called = True
                self._move_under_caller(node, caller)
        return node

    def node_of(self, layer: Any) -> LayerNode | None:
        node = self._by_id.get(id(layer))
        return node if node is not None and node.layer() is layer else None

    def explain(self, layer: Any, caveat: str) -> None:
        if node := self.node_of(layer):
            node.caveat = caveat

    def region(self, name: str, parent: LayerNode | None) -> LayerNode:
        parent = parent or self.root
        with self._growing:
            if (parent, name) not in self._regions:
                region = _Region()
                self._regions[parent, name] = (self._add(name, region), region)
                self._attach(self._regions[parent, name][0], parent)
        return self._regions[parent, name][0]

    def grow(self, start: LayerNode, everywhere: bool = True) -> None:
        """Add the layers below `start` that are new. Breadth first: paths are the shortest."""
        with self._growing:
            queue = deque([start])
            while queue:
                owner = queue.popleft()
                if owner.is_leaf or (holder := owner.layer()) is None:
                    continue
                known = list(owner.children.values()) if everywhere else []
                for name, layer in self._anatomy.named_parts(holder):
                    if not self.node_of(layer):
                        queue.append(self._add(name, layer))
                        self._attach(queue[-1], owner)
                queue += known

    def members(self) -> list[Any]:
        """The model and all that it holds."""
        return [layer for node in list(self._nodes) if (layer := node.layer()) is not None]

    def paths(self) -> list[str]:
        return [node.path for node in self._nodes[1:] if node.layer() is not None]

    def timed_paths(self) -> dict[int, str]:
        return {node.number: node.path for node in list(self._nodes) if node.timed}

    def facts(self) -> list[LayerFacts]:
        return [
            LayerFacts(
                number=node.number,
                parent=next((above.number for above in node.ancestors() if above.timed), None),
                name=node.name,
                path=node.path,
                type=REGION if isinstance(layer, _Region) else type(layer).__name__,
                params=self._anatomy.count_params(layer),
                output_shape=node.output_shape,
                caveat=node.caveat or self._anatomy.caveat_for(node),
            )
            for node in list(self._nodes)
            if node.timed and (layer := node.layer()) is not None
        ]

    def _add(self, name: str, layer: Any) -> LayerNode:
        node = LayerNode(weakref.ref(layer), len(self._nodes), self._anatomy.is_leaf(layer), name)
        self._nodes.append(node)
        self._by_id[id(layer)] = node
        return node

    def _attach(self, node: LayerNode, parent: LayerNode) -> None:
        name = label = node.name
        copies = 1
        while label in parent.children:  # only a functional model insists on unique names
            copies += 1
            label = f"{name}#{copies}"
        parent.children[label] = node
        node.parent = parent
        self._name(node, f"{parent.path}/{label}" if parent.parent else label)

    def _name(self, node: LayerNode, path: str) -> None:
        node.path = path
        node.timed = isinstance(node.layer(), _Region) or self._selection.includes(path)
        for label, child in node.children.items():
            self._name(child, f"{path}/{label}")

    def _move_under_caller(self, node: LayerNode, caller: LayerNode) -> None:
        """A layer with several owners is listed under the one that calls it first."""
        if node.parent in (None, caller) or node in (caller, *caller.ancestors()):
            return
        parts = self._anatomy.named_parts(caller.layer())
        if names := [name for name, part in parts if part is node.layer()]:
            assert node.parent is not None
            node.name = names[0]
            del node.parent.children[node.path.rpartition("/")[2]]
            self._attach(node, caller)
