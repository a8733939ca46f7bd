"""The layers that a model holds, found as they appear."""

from __future__ import annotations

import math
import threading
import weakref
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from layerclock._results.selection import Selection
from layerclock._results.sites import REGION
from layerclock._results.snapshot import LayerFacts
from layerclock._tensorflow import flavours, private_tf


@dataclass(eq=False)
class Branch:
    """A layer's one place in the tree. It does not keep the layer alive."""

    layer: weakref.ref[Any]
    number: int
    is_leaf: bool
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
    name: str


def _layers_held_by(module: Any, *others: type, recursive: bool = False) -> list[Any]:
    kinds = (*others, *(flavour.layers.Layer for flavour in flavours.known))
    return private_tf.held_by(module, kinds, recursive)


def _parts_of(holder: Any) -> list[Any]:
    flavour = flavours.of(holder)
    parts = flavour.parts_of(holder) if flavour else _layers_held_by(holder, tf.Module)
    inputs = tuple(flavour.layers.InputLayer for flavour in flavours.known)
    return [part for part in parts if not isinstance(part, inputs)]


def weights_of(holder: Any) -> list[Any]:
    if flavour := flavours.of(holder):
        return flavour.weights_of(holder)
    layers = _layers_held_by(holder, recursive=True)
    return [*getattr(holder, "variables", ()), *(w for layer in layers for w in weights_of(layer))]


def _count_params(holder: Any) -> int:
    unique = {id(weight): weight for weight in weights_of(holder)}
    return sum(math.prod(size or 0 for size in weight.shape) for weight in unique.values())


def _why_unseen(branch: Branch) -> str | None:
    """Building a model traces a `call` that is a `tf.function`, and TensorFlow keeps that trace."""
    for above in () if branch.called else branch.ancestors():
        methods = (getattr(above.layer(), name, None) for name in ("call", "__call__"))
        if any(isinstance(method, private_tf.TfFunction) for method in methods):
            return "did not run, or ran in a tf.function that was traced before instrument()"
    return None


class LayerTree:
    def __init__(self, model: Any, selection: Selection) -> None:
        self._selection = selection
        self._growing = threading.RLock()  # `report` may run beside training
        self._branches: list[Branch] = []
        self._by_id: dict[int, Branch] = {}
        self._regions: dict[tuple[Branch, str], tuple[Branch, _Region]] = {}
        self.root = self._add(model)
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
                region = _Region(name)
                self._regions[parent, name] = (self._add(region), region)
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
                for layer in _parts_of(holder):
                    if not self._known(layer):
                        queue.append(self._add(layer))
                        self._attach(queue[-1], owner)
                queue += known

    def members(self) -> list[Any]:
        """The model and all that it holds."""
        return [layer for branch in list(self._branches) if (layer := branch.layer()) is not None]

    def weights(self) -> list[Any]:
        return weights_of(self.root.layer())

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
                name=layer.name,
                path=branch.path,
                type=REGION if isinstance(layer, _Region) else type(layer).__name__,
                params=_count_params(layer),
                output_shape=branch.output_shape,
                caveat=branch.caveat or _why_unseen(branch),
            )
            for branch in list(self._branches)
            if branch.timed and (layer := branch.layer()) is not None
        ]

    def _known(self, layer: Any) -> Branch | None:
        branch = self._by_id.get(id(layer))
        return branch if branch is not None and branch.layer() is layer else None

    def _add(self, layer: Any) -> Branch:
        is_leaf = (flavour := flavours.of(layer)) is not None and flavour.is_leaf(layer)
        branch = Branch(weakref.ref(layer), len(self._branches), is_leaf)
        self._branches.append(branch)
        self._by_id[id(layer)] = branch
        return branch

    def _attach(self, branch: Branch, parent: Branch) -> None:
        name = label = getattr(branch.layer(), "name", "")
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
        if any(part is branch.layer() for part in _parts_of(caller.layer())):
            assert branch.parent is not None
            del branch.parent.children[branch.path.rpartition("/")[2]]
            self._attach(branch, caller)
