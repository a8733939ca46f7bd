"""Follow tensors into variables, optionals and lists, and out again.

Branches keep tensors for their gradient in optionals, and loops keep them in lists.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import tensorflow as tf

from layerclock._frameworks.tensorflow.costs.formulas import VIEWS
from layerclock._frameworks.tensorflow.costs.operands import Operand, Pushed
from layerclock._frameworks.tensorflow.costs.shapes import TracedOp

_HAND_ON = {"IdentityN", *VIEWS} - {"Bitcast", "ExpandDims", "Reshape", "Squeeze"}


def hand_on(op: TracedOp, inputs: Sequence[Operand]) -> list[Operand] | None:
    """The outputs of an op that only passes references around. None for any other op."""
    if op.type in _HAND_ON:
        return list(inputs)
    if op.type in ("ReadVariableOp", "OptionalGetValue"):
        is_known = len(inputs[0].items) == len(op.dtypes)
        return list(inputs[0].items) if is_known else op.unknown()
    if op.type == "OptionalFromValue":
        return [op.unknown()[0].holding(*inputs)]
    if op.type in ("OptionalHasValue", "OptionalNone", "FakeParam"):
        return op.unknown()
    if op.type in ("AddN", "AddV2", "ZerosLike") and op.dtypes[0] == tf.variant:
        return [next((each for each in inputs if each.items), inputs[0])]
    return _list_op(op, inputs) if "TensorList" in op.type else None


def _list_op(op: TracedOp, inputs: Sequence[Operand]) -> list[Operand] | None:
    """A list's element stands for all of them, and its memory for that of the whole list."""
    first, (result, *others) = inputs[0], op.unknown()
    element = first.items[0] if first.items else None
    match op.type.removeprefix("TensorList"):
        case "FromTensor" if first.shape:
            return [replace(result, items=(first.view(first.shape[1:]),), length=first.shape[0])]
        case "Reserve":
            count = inputs[1].array
            return [
                replace(result, length=None if count is None else int(count), items=_of(op, first))
            ]
        case "SetItem":
            item = inputs[2]
            if element is None or element.shape != item.shape:
                element = Operand.new(item.dtype, item.shape)
            element.memory.bytes = max(element.memory.bytes, item.bytes * (first.length or 1))
            return [first.holding(element)]
        case "GetItem" if element:
            return [element]
        case "Stack" if element and element.shape is not None and first.length is not None:
            return [element.view((first.length, *element.shape))]
        case "PushBack":
            return [replace(first, pushed=Pushed(inputs[1], first.pushed))]
        case "PopBack" if first.pushed:
            return [replace(first, pushed=first.pushed.below), first.pushed.top]
        case "Length" if first.length is not None:
            return [replace(result, shape=(), array=np.array(first.length, np.int32))]
        case "ElementShape" if element and element.shape is not None:
            array = np.array(element.shape, result.dtype.as_numpy_dtype)
            return [replace(result, shape=array.shape, array=array)]
    return [result, *others]


def _of(op: TracedOp, shape: Operand) -> tuple[Operand, ...]:
    """The element of a new list. Until one is set, it reads as zeros of this shape."""
    if shape.array is None or shape.array.ndim != 1 or (shape.array < 0).any():
        return ()
    return (Operand.new(tf.as_dtype(op.attrs["element_dtype"]), tuple(shape.array.tolist())),)
