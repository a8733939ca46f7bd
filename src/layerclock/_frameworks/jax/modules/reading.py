"""Read the outline of a module of Flax NNX or Equinox, which keeps its parts in attributes."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import jax
import numpy as np

from layerclock._frameworks.jax.modules.outline import Part, new_part
from layerclock._runtime.weights import bytes_of

Path: TypeAlias = tuple[str, ...]


def is_module(value: Any) -> bool:
    return isinstance(value, (_class("flax.nnx", "Module"), _class("equinox", "Module")))


def library_of(module: Any) -> str:
    libraries = ("flax.nnx", "flax.linen", "equinox")
    return next(each for each in libraries if isinstance(module, _class(each, "Module")))


def _class(library: str, name: str) -> Any:
    return getattr(sys.modules.get(library), name, ())


class Reading:
    """It holds on to the modules and weights, so that their ids stay theirs."""

    def __init__(self, module: Any) -> None:
        self.modules: dict[int, tuple[Path, Any]] = {}
        self.weights: dict[int, tuple[Path, Any]] = {}  # with the path of the module that has each
        self._parts: dict[int, tuple[Part, dict[int, int]]] = {}
        self._places: dict[int, Path] = {}  # of the weights themselves
        self.outline, _ = self._read(module, ())

    def _read(self, holder: Any, path: Path) -> tuple[Part, dict[int, int]]:
        """Return its part, and the size of each weight in it."""
        part, sizes = new_part(type(holder)), dict[int, int]()
        if is_module(holder):
            self.modules[id(holder)] = path, holder
        for name, value in _items_of(holder):
            if id(value) in self.modules and id(value) not in self._parts:  # it leads back up
                continue
            if is_module(value) or isinstance(value, list | tuple | Mapping):
                inner, within = self._parts.get(id(value)) or self._read(value, (*path, name))
                sizes |= within
                if inner.parts or (is_module(value) and callable(value)):
                    part.parts[name] = inner
                else:
                    part.shapes |= {f"{name}/{key}": each for key, each in inner.shapes.items()}
            for index, weight in enumerate(_weights_in(value, holder)):
                part.shapes[f"{name}.{index}"] = tuple(weight.shape)
                sizes[id(weight)] = math.prod(weight.shape)
                self.weights.setdefault(id(weight), (path, weight))
                self._places.setdefault(id(weight), (*path, f"{name}.{index}"))
        part.params = sum(sizes.values())
        part.sizes = {
            self._places[x]: bytes_of(w.shape, w.dtype) for x in sizes for _, w in [self.weights[x]]
        }
        if is_module(holder):
            self._parts[id(holder)] = part, sizes
        return part, sizes


def _items_of(holder: Any) -> Iterable[tuple[str, Any]]:
    if is_module(holder):
        return [(str(name), value) for name, value in vars(holder).items()]
    items = holder.items() if isinstance(holder, Mapping) else enumerate(holder)
    return [(str(key), value) for key, value in items if not isinstance(value, int | float | str)]


def _weights_in(value: Any, holder: Any) -> list[Any]:
    """Flax says which of its variables are weights. In Equinox, every array of floats is one."""
    if isinstance(value, _class("flax.nnx", "Param")):
        return [each for each in jax.tree.leaves(value) if hasattr(each, "shape")]
    is_array = isinstance(value, jax.Array | jax.ShapeDtypeStruct | np.ndarray)
    if is_array and not isinstance(holder, _class("flax.nnx", "Module")):
        return [value] if jax.dtypes.issubdtype(value.dtype, np.inexact) else []
    return []
