"""List the ops of the graph that Inductor has lowered, for `costs/program_ops.py` to count.

The table is text in the program, since a program that comes from a cache has no graph.
"""

from __future__ import annotations

import json
import operator
from typing import Any

import torch

from layerclock._frameworks.torch.compiled import kernel_ops, labels, private_inductor
from layerclock._frameworks.torch.compiled.private_inductor import Wrapper
from layerclock._frameworks.torch.costs import flops

_PRODUCTS = ("mm", "bmm", "mv", "dot", "addmm", "baddbmm", "addmv")


def table_of(wrapper: Wrapper) -> str:
    table = _Table()
    for node in wrapper.graph_module.graph.nodes:
        if node.op == "output":
            for name, result in zip(wrapper.output_names(), node.args[0], strict=True):
                if name and isinstance(tensor := table.described(result), dict):
                    table.outputs[name] = tensor
        else:
            table.add(node)
    parts = {"inputs": table.inputs, "ops": table.ops, "outputs": table.outputs}
    return json.dumps(parts, separators=(",", ":"))


class _Table:
    def __init__(self) -> None:
        self.inputs: dict[str, Any] = {}  # by the name of the program's variable
        self.outputs: dict[str, Any] = {}
        self.ops: list[Any] = []
        self._values: dict[Any, Any] = {}  # by node
        self._storages = 0

    def add(self, node: Any) -> None:
        value = node.meta.get("val")
        if node.target is operator.getitem and isinstance(self._values[node.args[0]], list):
            self._values[node] = self._values[node.args[0]][node.args[1]]
            return
        base = self.described(private_inductor.aliased_input(node))
        self._values[node] = results = self._new(value, base if isinstance(base, dict) else None)
        if node.op == "placeholder":
            self.inputs[node.target] = results
        elif node.op == "call_function" and not private_inductor.is_view(node):
            name, overload, arguments = private_inductor.call_of(node)
            if value is None or isinstance(results, dict | list):  # so not a sum of sizes
                owner = kernel_ops.owner_of(node)
                name = flops.ELEMENTWISE_PRODUCT if _stands_for_product(node) else name
                groups = owner.groups if owner else ()
                self.ops.append([name, overload, groups, self.described(arguments), [results]])

    def described(self, argument: Any) -> Any:
        if isinstance(argument, torch.fx.Node):
            return self._values[argument]
        if isinstance(argument, list | tuple):
            return list(map(self.described, argument))
        return argument if isinstance(argument, int) else None

    def _new(self, value: Any, base: dict[str, Any] | None) -> Any:
        if isinstance(value, list | tuple):
            return [self._new(each, base) for each in value]
        if isinstance(value, torch.SymInt):
            return private_inductor.size_formula(value)
        if not isinstance(value, torch.Tensor):
            return None
        self._storages += 1
        strides = value.stride() if value.layout is torch.strided else ()
        return {
            "shape": list(map(private_inductor.size_formula, value.shape)),
            "dtype": str(value.dtype).removeprefix("torch."),
            "storage": base["storage"] if base else self._storages,
            "expanded": [i for i, step in enumerate(strides) if type(step) is int and not step],
        }


def _stands_for_product(node: Any) -> bool:
    """Inductor turns a product with a single row or column into a multiplication and a sum."""
    source = str(getattr(node.meta.get("original_aten"), "__name__", "")).partition(".")[0]
    has_two = all(isinstance(each, torch.fx.Node) for each in node.args)
    return source in _PRODUCTS and labels.name_of(node) == "mul" and has_two
