"""The paths in a model, kept in step with the layers that it holds.

A row is a path. A layer that replaces another takes over its row, and a path that is gone keeps
its row for the time that was recorded there.
"""

from __future__ import annotations

import time
import weakref
from collections import deque
from collections.abc import Iterable
from typing import Any, Protocol

from layerclock._analysis.snapshot import LayerFacts
from layerclock._locks import new_lock
from layerclock._runtime.layer_node import LayerNode
from layerclock._runtime.selection import Selection
from layerclock._runtime.weights import Weight

# A layer that is made anew in each call may get a new name each time. Once a parent has lost this
# many paths, such layers share a row.
_MOST_REMOVED = 64
_SLOW_SEARCH = 1e-3  # seconds


class Anatomy(Protocol):
    """What a framework knows of its layers."""

    def name_of(self, model: Any, /) -> str: ...
    def is_built(self, model: Any, /) -> bool: ...
    def named_parts(self, holder: Any, /) -> list[tuple[str, Any]]: ...
    def is_leaf(self, layer: Any, /) -> bool: ...
    def count_params(self, holder: Any, /) -> int: ...
    def weights_in(self, holder: Any, /) -> Iterable[Weight]: ...
    def caveat_for(self, node: LayerNode, /) -> str | None: ...

    def still_holds(self, holder: Any, name: str, layer: Any, /) -> bool:
        """A quick check, for each call, that a part has not been moved or renamed."""


class LayerTree:
    def __init__(self, model: Any, selection: Selection, anatomy: Anatomy) -> None:
        self._selection, self._anatomy = selection, anatomy
        self._lock = new_lock()  # `report` may run beside training
        self.root = LayerNode(0, "", None)
        self._nodes = {"": self.root}  # by path
        self._by_id: dict[int, LayerNode] = {}
        self._regions: dict[tuple[LayerNode, str], LayerNode] = {}
        self._outsiders: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._next_search = 0.0
        self._bind(self.root, model)
        self.refresh()

    def node_of(self, layer: Any) -> LayerNode | None:
        """Where the layer was when the model was last looked at."""
        node = self._by_id.get(id(layer))
        return node if node is not None and node.layer() is layer else None

    def current(self, layer: Any, caller: LayerNode | None) -> LayerNode | None:
        """The same, if it is still there, as far as the way from `caller` shows."""
        node = part = self._by_id.get(id(layer))
        if node is None or node.layer() is not layer:
            return None
        while part and part is not caller and (parent := part.parent):
            if not self._anatomy.still_holds(holder := parent.layer(), part.name, layer):
                return None
            part, layer = parent, holder
        return node

    def find(self, layer: Any, caller: LayerNode) -> LayerNode | None:
        """The node of a layer that `caller` calls; None if the model does not hold that layer."""
        node = self.current(layer, caller) or self._search(layer, caller)
        if node is not None and not node.called:
            with self._lock:
                node = self._under_caller(node, caller)
                node.called = True
                for container in node.reached_from(caller)[:-1]:
                    container.passed_through = True
        return node

    def includes(self, layer: Any) -> bool:
        """For a call from outside. Most are of other models' layers, so those are remembered."""
        if self.node_of(layer):
            return True
        if self._outsiders.get(id(layer)) is layer or time.perf_counter() < self._next_search:
            return False
        start = time.perf_counter()
        if self._search(layer, self.root):
            return True
        # Another large model would otherwise have this one searched once for each of its layers.
        if (seconds := time.perf_counter() - start) > _SLOW_SEARCH:
            self._next_search = start + 10 * seconds
        self._outsiders[id(layer)] = layer
        return False

    def explain(self, layer: Any, caveat: str) -> None:
        if node := self.node_of(layer):
            node.caveat = caveat

    def region(self, name: str, parent: LayerNode | None) -> LayerNode:
        parent = parent or self.root
        with self._lock:
            if (parent, name) not in self._regions:
                self._regions[parent, name] = self._add(name, parent)
                self._regions[parent, name].timed = True
        return self._regions[parent, name]

    def refresh(self) -> None:
        """Look at the whole model again."""
        with self._lock:
            if self._update(self.root, everywhere=True):  # a layer may have lost the first owner
                self._update(self.root, everywhere=True)

    def members(self) -> list[Any]:
        """The model and all that it holds."""
        return [layer for node in list(self._by_id.values()) if (layer := node.layer()) is not None]

    def depths(self) -> dict[str, int]:
        """By the path of each layer that the model holds."""
        return {node.path: node.depth for node in list(self._by_id.values()) if node.parent}

    def timed_paths(self) -> dict[int, str]:
        return {node.number: node.path for node in list(self._nodes.values()) if node.timed}

    def facts(self) -> list[LayerFacts]:
        return [
            LayerFacts(
                number=node.number,
                parent=next((above.number for above in node.ancestors() if above.timed), None),
                name=node.name,
                path=node.path,
                depth=node.depth,
                type=node.type,
                params=self._anatomy.count_params(node.layer()) if is_held else 0,
                output_shape=node.output_shape,
                caveat=node.caveat or (self._anatomy.caveat_for(node) if is_held else None),
                removed=node.removed,
                replaced_at=node.replaced_at,
                returns_input=node.returns_input,
            )
            for node in list(self._nodes.values())
            if node.timed
            for is_held in [not (node.removed or node.is_region)]
        ]

    def _search(self, layer: Any, caller: LayerNode) -> LayerNode | None:
        """It may be new, moved, or made for this one call. Look nearby, and seldom everywhere."""
        with self._lock:
            for owner in (caller, *caller.ancestors()):
                self._update(owner, everywhere=False)
            kind = type(layer).__name__
            if not self.current(layer, caller) and (
                self.node_of(layer) or kind not in caller.strangers
            ):
                self.refresh()
            if (node := self.node_of(layer)) is None:
                caller.strangers.add(kind)
            return node

    def _update(self, start: LayerNode, everywhere: bool) -> bool:
        """Breadth first, so that paths are the shortest. Return whether any layer has left."""
        queue, any_left = deque([start]), False
        while queue:
            if (owner := queue.popleft()).removed:
                continue
            parts = self._parts_of(owner)
            known = [child for child in owner.children if not (child.removed or child.is_region)]
            for child in known:
                if parts.get(id(child.layer()), [None])[0] != child.name:
                    self._remove(child)
                    any_left = True
            new = [(name, layer) for name, layer in parts.values() if not self.node_of(layer)]
            queue += self._take_in(owner, new)
            queue += (child for child in known if everywhere or child.passed_through)
        return any_left

    def _parts_of(self, owner: LayerNode) -> dict[int, tuple[str, Any]]:
        holder = None if owner.is_leaf else owner.layer()
        parts = () if holder is None else self._anatomy.named_parts(holder)
        return {id(layer): (name, layer) for name, layer in parts}

    def _take_in(self, owner: LayerNode, parts: list[tuple[str, Any]]) -> list[LayerNode]:
        free, nodes = [child for child in owner.children if child.removed] if parts else [], []
        for name, layer in parts:
            fitting = [node for node in free if node.name == name]
            if not fitting and len(free) >= _MOST_REMOVED:
                fitting = [node for node in reversed(free) if node.type == type(layer).__name__]
            node = fitting[0] if fitting else self._add(name, owner)
            free = [each for each in free if each is not node]
            node.name = name
            self._bind(node, layer)
            nodes.append(node)
        return nodes

    def _add(self, name: str, parent: LayerNode) -> LayerNode:
        path = first = f"{parent.path}/{name}" if parent.parent else name
        copies = 1
        while path in self._nodes:  # only a functional model insists on unique names
            copies += 1
            path = f"{first}#{copies}"
        node = LayerNode(len(self._nodes), name, parent, path, parent.depth + 1)
        node.timed = self._selection.includes(path, node.depth)
        self._nodes[path] = node
        parent.children.append(node)
        return node

    def _bind(self, node: LayerNode, layer: Any) -> None:
        if node.layer() is not layer:
            node.replaced_at = time.monotonic_ns() if node.called or node.passed_through else 0
            node.output_shape, node.caveat, node.returns_input = None, None, False
        node.layer, node.layer_id, node.type = weakref.ref(layer), id(layer), type(layer).__name__
        node.is_leaf, node.removed = self._anatomy.is_leaf(layer), False
        self._by_id[id(layer)] = node

    def _remove(self, node: LayerNode) -> None:
        for each in (node, *node.descendants()):
            each.removed = not each.is_region
            if self._by_id.get(each.layer_id) is each:
                del self._by_id[each.layer_id]

    def _under_caller(self, node: LayerNode, caller: LayerNode) -> LayerNode:
        """A layer with several owners is listed under the one that calls it first."""
        if node.parent in (None, caller) or caller.removed or node in (caller, *caller.ancestors()):
            return node
        if (part := self._parts_of(caller).get(node.layer_id)) is None:
            return node
        self._remove(node)
        (moved,) = self._take_in(caller, [part])
        self._update(moved, everywhere=False)
        return moved
