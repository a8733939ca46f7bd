"""The immutable result of listing the ops in each layer."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from layerclock._errors import UnknownNameError, suggest
from layerclock._model.display import Displayable
from layerclock._model.profile import Profile, Timing

if TYPE_CHECKING:
    from layerclock._export.tables.op_table import OpTable

PHASE = "phase"  # the type of a phase that is listed in place of layers


@dataclass(frozen=True)
class Op:
    """All the ops of one type in a pass. Under XLA, the kernels of one kind that hold the same."""

    type: str
    holds: tuple[str, ...]  # under XLA, the TensorFlow ops that went into the kernel
    names: tuple[str, ...] = field(repr=False)
    calls: float  # in a step
    time: Timing


@dataclass(frozen=True)
class PassOps:
    """One pass of a layer, without the layers in it."""

    time: Timing
    ops: tuple[Op, ...]  # slowest first
    coverage: float  # the part of `time` in which some op ran


@dataclass(frozen=True)
class LayerOps:
    """A phase is listed like a layer. Its ops are in `forward`, unless they are gradients."""

    path: str
    type: str
    forward: PassOps | None
    backward: PassOps | None
    note: str | None


@dataclass(frozen=True, repr=False, eq=False)
class Ops(Displayable):
    """Print it, or look a layer up by path or name."""

    layers: tuple[LayerOps, ...]
    profile: Profile  # of the same steps

    def __getitem__(self, key: str) -> LayerOps:
        is_listed = any(layer.path == key for layer in self.layers)
        path = key if is_listed else self.profile[key].path
        if found := next((layer for layer in self.layers if layer.path == path), None):
            return found
        nearest = suggest(key, [layer.path for layer in self.layers])
        raise UnknownNameError(f"{key!r} lies outside what was asked for. {nearest}")

    def __iter__(self) -> Iterator[LayerOps]:
        return iter(self.layers)

    def table(self) -> OpTable:
        """Every op of every pass, where printing shows the slowest."""
        from layerclock._export.tables.op_table import OpTable

        return OpTable(self, whole=True)

    def __rich__(self) -> OpTable:
        from layerclock._export.tables.op_table import OpTable

        return OpTable(self, whole=False)
