"""A function's definition as a graph of labelled nodes that can be edited and written back."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from layerclock._frameworks.tensorflow import private_tf
from layerclock._frameworks.tensorflow.hooks.op_groups import NOWHERE, OpGroup
from layerclock._frameworks.tensorflow.markers.library import FunctionLibrary, callees, flag
from layerclock._frameworks.tensorflow.markers.names import prefix_of_inlined
from layerclock._runtime.scopes import Stack, nest

_GUESS_FOR_UNKNOWN_SIZE = 64

# A function with any other attribute is special to the runtime, and must stay a function.
_PLAIN_FUNCTION_ATTRS = {
    "_construction_context",
    "_input_shapes",
    "_XlaMustCompile",
    "backward_function_name",
    "forward_function_name",
}


@dataclass(eq=False, slots=True)
class Value:
    """A tensor. `node` is None for an argument of the function."""

    ref: str
    dtype: int
    node: Node | None = None
    position: int = 0  # among the outputs of `node`
    tensor: Any = None  # as it was traced, if that is known

    @property
    def has_fixed_shape(self) -> bool:
        return self.tensor is not None and self.tensor.shape.is_fully_defined()

    @property
    def size(self) -> float:
        return size_of(self.tensor)


def size_of(tensor: Any) -> float:
    """Roughly how many elements a traced tensor has."""
    if tensor is None or tensor.shape.rank is None:
        return math.inf
    sizes = tensor.shape.as_list()
    return math.prod(_GUESS_FOR_UNKNOWN_SIZE if size is None else size for size in sizes)


@dataclass(eq=False, slots=True)
class Node:
    proto: Any
    stack: Stack = ()
    order: tuple[int, ...] = ()
    inputs: list[Value] = field(default_factory=list)
    after: list[Node] = field(default_factory=list)  # control inputs
    outputs: list[Value] = field(default_factory=list)

    @property
    def op(self) -> str:
        return str(self.proto.op)


@dataclass(eq=False, slots=True)
class Boundary:
    """The start of an op group. If its call really runs, it is recorded even if it has no ops."""

    stack: Stack
    order: tuple[int, ...]
    enters: bool
    results: list[Value]


def expand(proto: Any, arguments: Iterable[Any]) -> Iterator[tuple[str, int, int]]:
    """The argument name, the index within it and the dtype of each input or output of a node."""
    for argument in arguments:
        if argument.type_list_attr:
            dtypes = list(proto.attr[argument.type_list_attr].list.type)
        else:
            count = proto.attr[argument.number_attr].i if argument.number_attr else 1
            dtypes = [argument.type or proto.attr[argument.type_attr].type] * count
        for index, dtype in enumerate(dtypes):
            yield argument.name, index, dtype


class Dataflow:
    """Plain calls are inlined, as the runtime would do, so that their ops can be told apart."""

    def __init__(self, library: FunctionLibrary, name: str, context: Stack, xla: bool) -> None:
        self._library = library
        self._original = library.definition(name)
        self.xla = xla or flag(self._original, "_XlaMustCompile")
        self.nodes: list[Node] = []
        self.boundaries: list[Boundary] = []
        self.arguments = [Value(a.name, a.type) for a in self._original.signature.input_arg]
        self.results, self.must_run = self._read(name, self.arguments, "", context, ())

    def add(
        self, op: str, inputs: Sequence[Value] = (), after: Sequence[Node] = (), **attrs: Any
    ) -> Node:
        """Add a node. An attribute is a dtype's number, or a list of those or of `stamps`."""
        proto = private_tf.NodeDef(name=f"layerclock/{op}_{len(self.nodes)}", op=op)
        for name, value in attrs.items():
            if isinstance(value, list):
                listed = proto.attr[name].list
                listed.SetInParent()
                (listed.i if name == "stamps" else listed.type).extend(value)
            else:
                proto.attr[name].type = value
        node = self._add_node(proto)
        node.inputs, node.after = list(inputs), list(after)
        return node

    def constant(self, number: int) -> Value:
        node = self.add("Const", dtype=tf.int32.as_datatype_enum)
        node.proto.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(number, tf.int32))
        return node.outputs[0]

    def identity(self, value: Value, after: Sequence[Node] = (), device: str = "") -> Value:
        node = self.add("Identity", [value], after, T=value.dtype)
        node.proto.device = device or (value.node.proto.device if value.node else "")
        node.outputs[0].tensor = value.tensor
        return node.outputs[0]

    def definition(self) -> Any:
        """The function as it is now, with its original name and signature."""
        result = private_tf.FunctionDef()
        result.CopyFrom(self._original)
        del result.node_def[:]
        for node in self.nodes:
            node.proto.input[:] = [
                *(value.ref for value in node.inputs),
                *(f"^{earlier.proto.name}" for earlier in dict.fromkeys(node.after)),
            ]
            result.node_def.append(node.proto)
        for output, value in zip(result.signature.output_arg, self.results, strict=True):
            result.ret[output.name] = value.ref
        return result

    def _add_node(self, proto: Any) -> Node:
        node, outputs = Node(proto), expand(proto, private_tf.op_signature(proto.op).output_arg)
        node.outputs = [
            Value(f"{proto.name}:{name}:{index}", dtype, node, position)
            for position, (name, index, dtype) in enumerate(outputs)
        ]
        self.nodes.append(node)
        return node

    def _read(
        self,
        name: str,
        arguments: Sequence[Value],
        prefix: str,
        context: Stack,
        order: tuple[int, ...],
    ) -> tuple[list[Value], list[Node]]:
        """Add a function's nodes. Return its results, and the nodes that it must run."""
        definition = self._library.definition(name)
        values = dict(zip((a.name for a in definition.signature.input_arg), arguments, strict=True))
        nodes = {each.name: self._add_node(_renamed(each, prefix)) for each in definition.node_def}
        for node in nodes.values():
            values |= {value.ref.removeprefix(prefix): value for value in node.outputs}
        for node in nodes.values():
            for ref in node.proto.input:
                if not ref.startswith("^"):
                    node.inputs.append(values[ref])
                elif earlier := nodes.get(ref[1:]) or values[ref[1:]].node:
                    node.after.append(earlier)

        self._label(name, arguments, nodes, context, order)
        for node in nodes.values():
            if self._should_inline(node):
                self._inline(node)
        return (
            [values[definition.ret[output.name]] for output in definition.signature.output_arg],
            [nodes[definition.control_ret[each]] for each in definition.signature.control_output],
        )

    def _label(
        self,
        name: str,
        arguments: Sequence[Value],
        nodes: dict[str, Node],
        context: Stack,
        order: tuple[int, ...],
    ) -> None:
        """Give nodes their scopes and order, and values their shape, from the traced graph."""
        graph, labels = self._library.graph(name), self._library.labels(name)
        ops = {op.name: op for op in graph.get_operations()} if graph is not None else {}
        groups = list(dict.fromkeys(labels.groups)) if labels else [NOWHERE]
        ranks = {key: rank for rank, key in enumerate(sorted({each.order for each in groups}))}
        stacks: dict[OpGroup, Stack] = {each: nest(context, each.stack) for each in groups}

        outputs = {node_name: node.outputs for node_name, node in nodes.items()}
        for value, tensor in zip(arguments, graph.inputs if ops else (), strict=False):
            value.tensor, outputs[tensor.op.name] = tensor, [value]
        group = NOWHERE
        for index, (node_name, node) in enumerate(nodes.items()):
            if op := ops.get(node_name):  # else it was renamed, and stays with its predecessor
                group = labels.group_of(op) if labels else NOWHERE
                for value, tensor in zip(node.outputs, op.outputs, strict=False):
                    value.tensor = tensor
            node.stack, node.order = stacks[group], (*order, ranks[group.order], index)
        for group in groups:
            if group.enters or group.results:
                results = [v for op, i in group.results for v in outputs.get(op, [])[i : i + 1]]
                start = (*order, ranks[group.order], -1)
                self.boundaries.append(Boundary(stacks[group], start, group.enters, results))

    def _should_inline(self, node: Node) -> bool:
        if not node.op.endswith("PartitionedCall"):
            return False
        if self.xla:
            return True
        name = callees(node.proto)["f"].name
        plain = _PLAIN_FUNCTION_ATTRS.issuperset(self._library.definition(name).attr)
        return (
            plain and not self._library.is_compiled(node.proto) and any(self._library.stacks(name))
        )

    def _inline(self, call: Node) -> None:
        """Put the callee's nodes in place of `call`, which stays as a no-op for its effects."""
        first = len(self.nodes)
        arguments = [self.identity(value, call.after) for value in call.inputs]
        name = callees(call.proto)["f"].name
        prefix = prefix_of_inlined(call.proto.name, name)
        results, must_run = self._read(name, arguments, prefix, call.stack, call.order)
        for node in self.nodes[first + len(arguments) :]:
            node.proto.device = _merged_device(call.proto.device, node.proto.device)
            if not node.inputs and node.op != "Const":
                node.after += call.after
        for output, result in zip(call.outputs, results, strict=True):
            stand_in = self.add("Identity", [result], T=output.dtype)
            stand_in.proto.device = call.proto.device
            output.ref, output.node, output.position = stand_in.outputs[0].ref, stand_in, 0
            stand_in.outputs = [output]
        # Two calls of one trace have the same scopes. Returning in between tells them apart.
        self.boundaries.append(Boundary(call.stack, (*call.order, 2**62), False, call.outputs))
        call.proto = private_tf.NodeDef(name=call.proto.name, op="NoOp", device=call.proto.device)
        call.inputs, call.outputs = [], []
        call.after += must_run


def _renamed(proto: Any, prefix: str) -> Any:
    copy = private_tf.NodeDef()
    copy.CopyFrom(proto)
    copy.name = prefix + proto.name
    if prefix and "_class" in copy.attr:
        groups = copy.attr["_class"].list.s
        groups[:] = [group.replace(b"loc:@", b"loc:@" + prefix.encode()) for group in groups]
    return copy


def _merged_device(outer: str, inner: str) -> str:
    if not (outer and inner):
        return outer or inner
    parse = tf.DeviceSpec.from_string
    return str(parse(outer).make_merged_spec(parse(inner)).to_string())
