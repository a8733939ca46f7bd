"""What counting knows of a tensor: its shape, its memory and, if it is tiny, its contents."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import tensorflow as tf

from layerclock._analysis.ledger import Tensor

Sizes: TypeAlias = tuple[int, ...]

TINY = 16  # elements. Shapes, paddings and the counters of loops have no more.


class Pushed(NamedTuple):
    """The top of a list that a loop uses as a stack, to keep tensors for its gradient."""

    top: Operand
    below: Pushed | None


@dataclass(frozen=True, eq=False, repr=False, slots=True)
class Operand:
    dtype: Any
    shape: Sizes | None  # None unless every size is known
    memory: Tensor
    array: Any = None  # its contents, where shapes or trip counts may follow from them
    items: tuple[Operand, ...] = ()  # a variable's value, an optional's values, a list's element
    length: int | None = None  # of a list
    pushed: Pushed | None = None

    @classmethod
    def new(
        cls, dtype: Any, shape: Sizes | None, array: Any = None, is_weight: bool = False
    ) -> Operand:
        return cls(dtype, shape, Tensor(bytes_of(dtype, shape), is_weight), array)

    @property
    def elements(self) -> int:
        return 0 if self.shape is None else math.prod(self.shape)

    @property
    def bytes(self) -> int:
        return bytes_of(self.dtype, self.shape)

    @property
    def is_bookkeeping(self) -> bool:
        """A scalar or a shape, which is no part of what a layer moves or keeps."""
        is_index = self.dtype.is_integer and self.shape is not None and self.elements <= TINY
        return self.shape == () or is_index

    def view(self, shape: Sizes | None, dtype: Any = None, array: Any = None) -> Operand:
        return Operand(dtype or self.dtype, shape, self.memory, array)

    def holding(self, *items: Operand) -> Operand:
        return replace(self, items=items)


def bytes_of(dtype: Any, shape: Sizes | None) -> int:
    return 0 if shape is None or not has_numbers(dtype) else math.prod(shape) * int(dtype.size)


def has_numbers(dtype: Any) -> bool:
    return dtype not in (tf.resource, tf.variant, tf.string)


def sizes_of(shape: Any) -> Sizes | None:
    """From a `tf.TensorShape`."""
    return tuple(shape.as_list()) if shape.is_fully_defined() else None
