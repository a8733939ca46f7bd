"""Find the nodes of a function that do work when it runs, and what they read."""

from __future__ import annotations

import heapq
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import tensorflow as tf

from layerclock._frameworks.tensorflow import private_tf
from layerclock._frameworks.tensorflow.markers.dataflow import (
    Boundary,
    Dataflow,
    Node,
    Value,
    expand,
)
from layerclock._frameworks.tensorflow.markers.library import CALLERS, FunctionLibrary, callees
from layerclock._frameworks.tensorflow.op import op_library

# No more elements than a shape, a scalar or a short list of indices has.
SMALL = 256

RESOURCE = tf.resource.as_datatype_enum

_PASS_THROUGH = {"Identity", "IdentityN", "PreventGradient", "StopGradient"}
_SHAPE_QUERIES = {"Rank", "Shape", "ShapeN", "Size", "VariableShape"}
_READS_ONLY_SHAPES = _SHAPE_QUERIES | {"OnesLike", "ZerosLike"}
_FREE = _PASS_THROUGH | _SHAPE_QUERIES | {"Const", "NoOp", "ReadVariableOp", "VarHandleOp"}
_BY_INDEX = ("Gather", "ResourceGather", "ResourceScatter", "ResourceSparseApply")
_READS_ONLY = _FREE | _READS_ONLY_SHAPES | {"ResourceGather", "ResourceGatherNd"}


class CycleError(ValueError):
    pass


def origin(value: Value) -> Value:
    """The tensor that `value` is another name for."""
    while value.node is not None and value.node.op in _PASS_THROUGH:
        value = value.node.inputs[value.position]
    return value


def in_dependency_order(
    nodes: Sequence[Node], ordered: Collection[Node] = (), boundaries: Sequence[Boundary] = ()
) -> Iterator[Node | Boundary]:
    """Each node after its inputs. Boundaries and `ordered` nodes keep their order if they can."""
    items: list[Node | Boundary] = [*nodes, *boundaries]
    missing = [0] * len(items)
    followers: dict[Node, list[int]] = {}
    for index, node in enumerate(nodes):
        for earlier in {*node.after, *(value.node for value in node.inputs if value.node)}:
            followers.setdefault(earlier, []).append(index)
            missing[index] += 1

    def entry(index: int) -> tuple[tuple[int, ...], int]:
        item = items[index]
        return item.order if isinstance(item, Boundary) or item in ordered else (), index

    ready = sorted(entry(index) for index, count in enumerate(missing) if not count)
    while ready:
        item = items[heapq.heappop(ready)[1]]
        yield item
        for index in followers.get(item, ()) if isinstance(item, Node) else ():
            missing[index] -= 1
            if not missing[index]:
                heapq.heappush(ready, entry(index))
    if any(missing):
        raise CycleError("the function's graph has a cycle")


class Analysis:
    """What will really run, worked out before any marker could keep dead work alive."""

    def __init__(
        self, flow: Dataflow, library: FunctionLibrary, used: Collection[int] | None
    ) -> None:
        self._flow, self._library = flow, library
        self.live_values: set[Value] = set()
        self._live_nodes: set[Node] = set()
        self._find_live([v for i, v in enumerate(flow.results) if used is None or i in used])

        # These follow from constants and shapes alone.
        self.static: set[Node] = set()
        for node in in_dependency_order(flow.nodes):
            if isinstance(node, Node) and self._is_static(node):
                self.static.add(node)

        compile_time = _compile_time_cone(flow, library)[0] if flow.xla else set()
        self.working = {
            node
            for node in self._live_nodes
            if node.op not in _FREE and node not in compile_time and not self._is_folded(node)
        }
        self.working |= set() if flow.xla else self._copying_reads()

    def reads(self, node: Node) -> list[Value]:
        """The inputs whose contents, and not just whose shapes, the node waits for."""
        if node.op not in _READS_ONLY_SHAPES:
            return node.inputs
        return [] if self._flow.xla else [v for v in node.inputs if not v.has_fixed_shape]

    def live_outputs(self, node: Node) -> set[int]:
        return {index for index, value in enumerate(node.outputs) if value in self.live_values}

    def replaceable_inputs(self, node: Node) -> list[int]:
        """The positions of the inputs that may be routed through something else."""
        if node.op in _READS_ONLY_SHAPES:
            return []
        fixed = _constant_inputs(node.proto, self._library) if self._flow.xla else ()
        return [
            index
            for index, value in enumerate(node.inputs)
            if index not in fixed and value.dtype != RESOURCE
            if origin(value).node not in self.static
        ]

    def _copying_reads(self) -> set[Node]:
        """Once a variable has been accessed by index, as a table is, each whole read copies it."""
        indexed = (node for node in self._live_nodes if node.op.startswith(_BY_INDEX))
        tables = {origin(node.inputs[0]) for node in indexed}
        reads = (node for node in self._live_nodes if node.op == "ReadVariableOp")
        return {
            node
            for node in reads
            if node.outputs[0].size > SMALL
            and not tables.isdisjoint([origin(node.inputs[0]), *node.outputs])
        }

    def _find_live(self, results: list[Value]) -> None:
        xla = self._flow.xla  # it drops control edges, and whatever has no effect on a variable
        effects = filter(self._writes_variable, self._flow.nodes) if xla else self._flow.must_run
        unvisited: list[Value | Node] = [*results, *effects]
        while unvisited:
            item = unvisited.pop()
            if isinstance(item, Node):
                if item not in self._live_nodes:
                    self._live_nodes.add(item)
                    unvisited += self.reads(item)
                    unvisited += [] if xla else item.after
            elif item not in self.live_values:
                self.live_values.add(item)
                if item.node is not None and item.node.op == "IdentityN":  # as custom gradients use
                    unvisited.append(item.node.inputs[item.position])
                    unvisited += [] if xla else item.node.after
                elif item.node is not None:
                    unvisited.append(item.node)

    def _writes_variable(self, node: Node) -> bool:
        if node.op not in CALLERS:
            return _is_write(node.proto)
        names = (reference.name for reference in callees(node.proto).values())
        return any(_is_write(inner) for name in names for inner in self._library.nodes(name))

    def _is_static(self, node: Node) -> bool:
        if node.op in _READS_ONLY_SHAPES:
            return True
        if callees(node.proto) or private_tf.op_signature(node.op).is_stateful:
            return False
        return all(origin(value).node in self.static for value in node.inputs)

    def _is_folded(self, node: Node) -> bool:
        """XLA folds or fuses whatever is static. A graph still has to fill a large tensor."""
        return node in self.static and (
            self._flow.xla or all(value.size <= SMALL for value in node.outputs)
        )


def _is_write(proto: Any) -> bool:
    if proto.op in _READS_ONLY or proto.op in CALLERS:
        return False
    return any(
        argument.type == RESOURCE for argument in private_tf.op_signature(proto.op).input_arg
    )


def _constant_inputs(proto: Any, library: FunctionLibrary) -> set[int]:
    """The positions of the inputs that XLA must know at compile time."""
    if proto.op in CALLERS:
        first = CALLERS[proto.op].first_argument
        names = (reference.name for reference in callees(proto).values())
        return {first + index for name in names for index in _constant_arguments(name, library)}
    inputs = expand(proto, private_tf.op_signature(proto.op).input_arg)
    return {
        index
        for index, (argument, _, _) in enumerate(inputs)
        if op_library.xla_needs_constant(proto.op, argument)
    }


def _constant_arguments(name: str, library: FunctionLibrary) -> set[int]:
    if name not in library.constant_arguments:
        flow = Dataflow(library, name, (), xla=True)
        _, needed = _compile_time_cone(flow, library)
        indices = {index for index, value in enumerate(flow.arguments) if value in needed}
        library.constant_arguments[name] = indices
    return library.constant_arguments[name]


def _compile_time_cone(flow: Dataflow, library: FunctionLibrary) -> tuple[set[Node], set[Value]]:
    """All that XLA evaluates while it compiles. A marker on such a path would make that fail."""
    nodes: set[Node] = set()
    values: set[Value] = set()
    unvisited = [
        node.inputs[index] for node in flow.nodes for index in _constant_inputs(node.proto, library)
    ]
    while unvisited:
        value = origin(unvisited.pop())
        values.add(value)
        node = value.node
        if node is None or node in nodes or node.op in _SHAPE_QUERIES:
            continue
        if node.op in CALLERS:  # a loop or branch hands constants on, and still does its work
            continue
        nodes.add(node)
        unvisited += node.inputs
    return nodes, values
