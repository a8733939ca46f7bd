"""Work out what a traced op gives for a real batch, without running the step.

A trace leaves sizes open. TensorFlow's own shape functions fill them in, on a scratch graph, and
the arithmetic on shapes and counters that they depend on is run on the CPU.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from layerclock._frameworks.tensorflow import private_tf
from layerclock._frameworks.tensorflow.costs.formulas import (
    SHAPE_QUERIES,
    VIEWS,
    Attrs,
    has_no_flops,
)
from layerclock._frameworks.tensorflow.costs.operands import (
    TINY,
    Operand,
    Sizes,
    has_numbers,
    sizes_of,
)
from layerclock._frameworks.tensorflow.markers.dataflow import Node, Value

_Result = tuple[Sizes | None, Any]  # a shape, and the contents if they are known


class TracedOp:
    """A node, read once for all the times that a loop runs it."""

    def __init__(self, node: Node) -> None:
        self.node, self.type = node, node.op
        self.protos = {k: v for k, v in sorted(node.proto.attr.items()) if not k.startswith("_")}
        self.attrs: Attrs = {name: _decoded(value) for name, value in self.protos.items()}
        self.dtypes = [tf.as_dtype(value.dtype) for value in node.outputs]
        self.shapes = list(map(_traced_shape, node.outputs))
        self.key = self.type, repr(self.attrs)
        self.can_run = (
            has_no_flops(self.type) and not private_tf.op_signature(self.type).is_stateful
        )

    def unknown(self) -> list[Operand]:
        """Its outputs, as far as the trace knows them."""
        return list(map(Operand.new, self.dtypes, self.shapes))


def _traced_shape(value: Value) -> Sizes | None:
    return None if value.tensor is None else sizes_of(value.tensor.shape)


class Shapes:
    def __init__(self) -> None:
        self._graph = tf.Graph()
        self._results: dict[Hashable, list[_Result]] = {}
        self._inputs: dict[Hashable, Any] = {}

    def outputs_of(self, op: TracedOp, inputs: Sequence[Operand]) -> list[Operand]:
        if op.type == "Const":
            return [_constant(op)]
        if op.type in SHAPE_QUERIES:
            return [_answer(op.type, *each) for each in zip(inputs, op.dtypes, strict=True)]
        if op.type.startswith("ResourceGather") and inputs[0].items:
            inputs = [inputs[0].items[0], *inputs[1:]]
        key = op.key, *map(_key_of, inputs)
        if key not in self._results:
            self._results[key] = self._work_out(op, inputs)
        return [
            inputs[0].view(shape, dtype, array)
            if op.type in VIEWS
            else Operand.new(dtype, shape, array)
            for dtype, (found, array), traced in zip(
                op.dtypes, self._results[key], op.shapes, strict=True
            )
            for shape in [traced if found is None else found]
        ]

    def _work_out(self, op: TracedOp, inputs: Sequence[Operand]) -> list[_Result]:
        shapes = self._infer(op, inputs) if None in op.shapes else op.shapes
        is_tiny = all(shape is None or np.prod(shape) <= TINY for shape in shapes)
        has_inputs = inputs and all(each.array is not None for each in inputs)
        if shapes and is_tiny and has_inputs and op.can_run and all(map(has_numbers, op.dtypes)):
            try:
                arrays = [each.array for each in inputs]
                results = private_tf.run_on_cpu(op.type, arrays, op.attrs, len(shapes))
                return [(each.shape, each if each.size <= TINY else None) for each in results]
            except tf.errors.OpError:  # as in a branch that does not run
                pass
        return [(shape, None) for shape in shapes]

    def _infer(self, op: TracedOp, inputs: Sequence[Operand]) -> list[Sizes | None]:
        if op.type == "ResourceGather":
            table, indices, batch = inputs[0].shape, inputs[1].shape, op.attrs.get("batch_dims", 0)
            return [(*indices, *table[batch + 1 :]) if table and indices is not None else None]
        try:
            with self._graph.as_default():
                made = self._add(op.type, list(map(self._stand_in, inputs)), op.protos)
        except (ValueError, TypeError, RuntimeError, tf.errors.OpError):  # or it is a function
            return [None] * len(op.shapes)
        return [sizes_of(each.shape) for each in made.outputs]

    def _stand_in(self, operand: Operand) -> Any:
        if (key := _key_of(operand)) not in self._inputs:
            attrs = {"dtype": private_tf.AttrValue(type=operand.dtype.as_datatype_enum)}
            if operand.array is None:
                attrs["shape"] = private_tf.AttrValue(
                    shape=tf.TensorShape(operand.shape).as_proto()
                )
            else:
                attrs["value"] = private_tf.AttrValue(tensor=tf.make_tensor_proto(operand.array))
            op = "Placeholder" if operand.array is None else "Const"
            self._inputs[key] = self._add(op, [], attrs).outputs[0]
        return self._inputs[key]

    def _add(self, op: str, inputs: list[Any], attrs: Attrs) -> Any:
        return private_tf.add_op(self._graph, op, inputs, attrs)


def _key_of(operand: Operand) -> Hashable:
    return operand.dtype, operand.shape, None if operand.array is None else operand.array.tobytes()


def _constant(op: TracedOp) -> Operand:
    """Like a weight, it is there whether or not a step keeps it."""
    proto, (dtype,) = op.protos["value"].tensor, op.dtypes
    shape = tuple(each.size for each in proto.tensor_shape.dim)
    is_tiny = has_numbers(dtype) and np.prod(shape) <= TINY
    return Operand.new(dtype, shape, tf.make_ndarray(proto) if is_tiny else None, is_weight=True)


def _answer(query: str, operand: Operand, dtype: Any) -> Operand:
    if query == "VariableShape":
        shape = operand.items[0].shape if operand.items else None
    else:
        shape = operand.shape
    if shape is None:
        return Operand.new(dtype, () if query in ("Rank", "Size") else None)
    answer = {"Rank": len(shape), "Size": operand.elements}.get(query, shape)
    array = np.array(answer).astype(dtype.as_numpy_dtype)
    return Operand.new(dtype, array.shape, array)


def _decoded(value: Any) -> Any:
    """An attribute as an eager op takes it. A tensor or a function is left out."""
    kind = value.WhichOneof("value")
    if kind == "list":
        listed = value.list
        shapes = map(tf.TensorShape, listed.shape)
        return [*listed.i, *listed.f, *listed.b, *listed.s, *listed.type, *shapes]
    if kind == "shape":
        return tf.TensorShape(value.shape)
    return getattr(value, kind) if kind in ("i", "f", "b", "s", "type") else None
