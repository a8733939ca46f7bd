"""A computation as one graph of ops, with those inside its fusions laid open."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from layerclock._frameworks.xla import hlo
from layerclock._frameworks.xla.source import labelled_op

NO_KERNEL = {
    "parameter",
    "constant",
    "tuple",
    "get-tuple-element",
    "bitcast",
    "after-all",
    "opt-barrier",
}
CONTROL_FLOW = {"while", "conditional"}

# Within a fusion these only say which element to read.
_INDEXING = {"broadcast", "iota", "reshape"}
_READS_A_PART = {"slice", "dynamic-slice", "gather"}
_WRITES_A_PART = {"dynamic-update-slice", "scatter"}
_COLLECTIVE = re.compile(r"all-(reduce|gather|to-all)|reduce-scatter|collective-")
_LIBRARY_PRODUCT = re.compile(r"cublas|cudnn\$(conv|fmha|blockScaled)|onednn\$(matmul|conv)")


@dataclass(eq=False, slots=True)
class Node:
    instruction: Any
    opcode: str
    operands: list[Node]
    label: int | None  # the op of the source that it is named after
    users: list[Node] = field(default_factory=list)

    @property
    def is_product(self) -> bool:
        if self.opcode == "custom-call":
            return bool(_LIBRARY_PRODUCT.search(self.instruction.custom_call_target))
        return self.opcode == "convolution" or self.opcode.endswith("dot")

    @property
    def is_collective(self) -> bool:
        """The start and the end of one that runs beside other kernels are named after it."""
        is_async = self.opcode.startswith("async-")
        return bool(_COLLECTIVE.search(self.instruction.name if is_async else self.opcode))

    @property
    def is_indexing(self) -> bool:
        return self.opcode in _INDEXING

    def flops(self) -> float:
        """They only divide a kernel among its products, and a library's call has just one."""
        instruction, summed = self.instruction, 1.0
        if self.opcode == "dot":
            sizes = self.operands[0].instruction.shape.dimensions
            axes = instruction.dot.lhs_contracting_dimensions
            summed = math.prod(sizes[axis] for axis in axes if axis < len(sizes))
        elif self.opcode == "convolution":
            sizes = self.operands[1].instruction.shape.dimensions
            features = sizes[instruction.convolution.kernel_output_feature_dimension]
            summed = math.prod(sizes) / (features or 1)
        return max(2 * summed * hlo.elements(instruction.shape), 1)

    def bytes(self) -> int:
        """What it would read and write if it ran alone."""
        written = hlo.size_in_bytes(self.instruction.shape)
        if self.opcode in _READS_A_PART:
            return 2 * written
        read = [
            hlo.size_in_bytes(each.instruction.shape) * (not each.is_indexing)
            for each in self.operands
        ]
        return 2 * sum(read[1:]) if self.opcode in _WRITES_A_PART else written + sum(read)


class Graph:
    def __init__(self, computations: Mapping[int, Any], computation: int) -> None:
        self._computations = computations
        self.nodes: list[Node] = []  # each after its operands
        self.kernels: dict[int, list[Node]] = {}  # the ops of each instruction that does work
        self.fused_loops: list[Node] = []  # the loops and branches that are part of a kernel
        self._add(computation, None)
        instructions = computations[computation].instructions
        self.without_operands = [
            x.id for x in instructions if x.id in self.kernels and not x.operand_ids
        ]

    def labels_in(self, computation: int) -> Iterator[int]:
        for instruction in self._computations[computation].instructions:
            label = labelled_op(instruction.metadata.op_name)
            if label is not None and instruction.opcode not in NO_KERNEL:
                yield label
            for callee in instruction.called_computation_ids:
                yield from self.labels_in(callee)

    def _add(self, number: int, arguments: Sequence[Node] | None) -> Node:
        """Return the result. `arguments` is None for the computation that the graph is of."""
        computation, values = self._computations[number], dict[int, Node]()
        for instruction in computation.instructions:
            opcode, first = instruction.opcode, len(self.nodes)
            operands = [values[each] for each in instruction.operand_ids]
            if opcode == "parameter" and arguments:
                value = arguments[instruction.parameter_number]
            elif opcode == "get-tuple-element" and operands[0].opcode == "tuple":
                value = operands[0].operands[instruction.tuple_index]
            elif opcode == "opt-barrier":
                value = operands[0]
            elif opcode in ("fusion", "call"):
                value = self._add(instruction.called_computation_ids[0], operands)
            else:
                value = Node(
                    instruction, opcode, operands, labelled_op(instruction.metadata.op_name)
                )
                for operand in operands:
                    operand.users.append(value)
                if opcode in CONTROL_FLOW and arguments is not None:
                    self.fused_loops.append(value)
                    for callee in instruction.called_computation_ids:
                        self._add(callee, ())
                self.nodes.append(value)
            values[instruction.id] = value
            if arguments is None and opcode not in NO_KERNEL:
                ops = [each for each in self.nodes[first:] if each.opcode not in NO_KERNEL]
                self.kernels[instruction.id] = ops
        return values[computation.root_id]
