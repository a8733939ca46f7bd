"""The layers that a model holds, found as they appear."""

from __future__ import annotations

import threading
import weakref
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

from layerclock._results.selection import Selection
from layerclock._results.sites import REGION
from layerclock._results.snapshot import LayerFacts


@dataclass(eq=False)
class Branch:
    """A layer's one place in the tree. It does not keep the layer alive."""

    layer: weakref.ref[Any]
    number: int
    is_leaf: bool
    name: str
    parent: Branch | None = None
    path: str = ""
    timed: bool = False
    called: bool = False
    children: dict[str, Branch] = field(default_factory=dict)
    output_shape: Any = None
    caveat: str | None = None

    def ancestors(self) -> Iterator[Branch]:
        branch = self.parent
        while branch is not None:
            yield branch
            branch = branch.parent

    def descendants(self) -> Iterator[Branch]:
        for child in list(self.children.values()):
            yield child
            yield from child.descendants()

    def reached_from(self, caller: Branch) -> list[Branch]:
        """This branch, after the containers that `caller` went through without calling them."""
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
    """Stands in a layer's place."""


class Anatomy(Protocol):
    """What an adapter knows of its framework's layers."""

    def named_parts(self, holder: Any, /) -> list[tuple[str, Any]]: ...
    def is_leaf(self, layer: Any, /) -> bool: ...
    def count_params(self, holder: Any, /) -> int: ...
    def caveat_for(self, branch: Branch, /) -> str | None: ...


class LayerTree:
    def __init__(self, model: Any, selection: Selection, anatomy: Anatomy) -> None:
        self._selection, self._anatomy = selection, anatomy
        self._growing = threading.RLock()  # `report` may run beside training
        self._branches: list[Branch] = []
        self._by_id: dict[int, Branch] = {}
        self._regions: dict[tuple[Branch, str], tuple[Branch, _Region]] = {}
        self.root = self._add("", model)
        self.grow(self.root)

    def find(self, layer: Any, caller: Branch) -> Branch | None:
        """The branch of a layer that `caller` calls; None if the model does not hold that layer."""
        branch = self._known(layer)
        if branch is None:  # perhaps made in build(), or perhaps made anew for each call
            for owner in (caller, *caller.ancestors()):
                self.grow(owner, everywhere=False)
            branch = self._known(layer)
        if branch is not None and not branch.called:
            with self._growing:
                branch.called = True
                self._move_under_caller(branch, caller)
        return branch

    def explain(self, layer: Any, caveat: str) -> None:
        if branch := self._known(layer):
            branch.caveat = caveat

    def region(self, name: str, parent: Branch) -> Branch:
        with self._growing:
            if (parent, name) not in self._regions:
                region = _Region()
                self._regions[parent, name] = (self._add(name, region), region)
                self._attach(self._regions[parent, name][0], parent)
        return self._regions[parent, name][0]

    def grow(self, start: Branch, everywhere: bool = True) -> None:
        """Add the layers below `start` that are new. Breadth first: paths are the shortest."""
        with self._growing:
            queue = deque([start])
            while queue:
                owner = queue.popleft()
                if owner.is_leaf or (holder := owner.layer()) is None:
                    continue
                known = list(owner.children.values()) if everywhere else []
                for name, layer in self._anatomy.named_parts(holder):
                    if not self._known(layer):
                        queue.append(self._add(name, layer))
                        self._attach(queue[-1], owner)
                queue += known

    def members(self) -> list[Any]:
        """The model and all that it holds."""
        return [layer for branch in list(self._branches) if (layer := branch.layer()) is not None]

    def paths(self) -> list[str]:
        return [branch.path for branch in self._branches[1:] if branch.layer() is not None]

    def path_of(self, layer: Any) -> str | None:
        return branch.path if (branch := self._known(layer)) else None

    def timed_paths(self) -> dict[int, str]:
        return {branch.number: branch.path for branch in list(self._branches) if branch.timed}

    def facts(self) -> list[LayerFacts]:
        return [
            LayerFacts(
                number=branch.number,
                parent=next((above.number for above in branch.ancestors() if above.timed), None),
                name=branch.name,
                path=branch.path,
                type=REGION if isinstance(layer, _Region) else type(layer).__name__,
                params=self._anatomy.count_params(layer),
                output_shape=branch.output_shape,
                caveat=branch.caveat or self._anatomy.caveat_for(branch),
            )
            for branch in list(self._branches)
            if branch.timed and (layer := branch.layer()) is not None
        ]

    def _known(self, layer: Any) -> Branch | None:
        branch = self._by_id.get(id(layer))
        return branch if branch is not None and branch.layer() is layer else None

    def _add(self, name: str, layer: Any) -> Branch:
        branch = Branch(weakref.ref(layer), len(self._branches), self._anatomy.is_leaf(layer), name)
        self._branches.append(branch)
        self._by_id[id(layer)] = branch
        return branch

    def _attach(self, branch: Branch, parent: Branch) -> None:
        name = label = branch.name
        copies = 1
        while label in parent.children:  # only a functional model insists on unique names
            copies += 1
            label = f"{name}#{copies}"
        parent.children[label] = branch
        branch.parent = parent
        self._name(branch, f"{parent.path}/{label}" if parent.parent else label)

    def _name(self, branch: Branch, path: str) -> None:
        branch.path = path
        branch.timed = isinstance(branch.layer(), _Region) or self._selection.includes(path)
        for label, child in branch.children.items():
            self._name(child, f"{path}/{label}")

    def _move_under_caller(self, branch: Branch, caller: Branch) -> None:
        """A layer with several owners is listed under the one that calls it first."""
        if branch.parent in (None, caller) or branch in (caller, *caller.ancestors()):
            return
        parts = self._anatomy.named_parts(caller.layer())
        if names := [name for name, part in parts if part is branch.layer()]:
            assert branch.parent is not None
            branch.name = names[0]
            del branch.parent.children[branch.path.rpartition("/")[2]]
            self._attach(branch, caller)
