"""Every private name of Concrete, and of PyTorch's ONNX export, that layerclock uses."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from concrete.compiler.utils import lookup_runtime_lib
from concrete.fhe import tag
from concrete.fhe.mlir.converter import Converter
from concrete.fhe.representation import Operation
from concrete.lang.dialects.tracing import TraceMessageOp
from concrete.ml.quantization import QuantizedModule
from concrete.ml.quantization.base_quantized_op import QuantizedOp

from layerclock._frameworks.patching import Function, Patch, patch

__all__ = ["lookup_runtime_lib", "tag"]

# The export to ONNX


def hook_export(undo: ExitStack, call_hook: Function, graph_hook: Function) -> None:
    """`call_hook(original, module, ...)` traces a module. `graph_hook` returns the graph first."""
    patch(undo, torch.nn.Module, "_slow_forward", call_hook)
    patch(undo, torch.onnx.utils, "_model_to_graph", graph_hook)


def set_scope_class(module: Any, name: str) -> None:
    """A scope is "class::attribute", and the nodes are named after the attribute alone."""
    scopes = torch.jit._trace._trace_module_map or {}
    if module in scopes:
        scopes[module] = f"{name}::{scopes[module].partition('::')[2]}"


@contextmanager
def not_tracing() -> Iterator[None]:
    state = torch._C._get_tracing_state()
    try:
        torch._C._set_tracing_state(None)
        yield
    finally:
        torch._C._set_tracing_state(state)


def scoped_names(graph: Any) -> Iterator[tuple[list[str], str]]:
    for node in graph.nodes():
        own = [node.s("onnx_name")] if node.hasAttribute("onnx_name") else []
        yield [*own, *(value.debugName() for value in node.outputs())], node.scopeName()


# From quantised ops to a circuit


def hook_quantized_ops(undo: ExitStack, compile_hook: Function, op_hook: Function) -> None:
    """`compile_hook(original, quantized_module, ...)` traces each op through `op_hook`."""
    patch(undo, QuantizedModule, "compile", compile_hook)
    patch(undo, QuantizedOp, "__call__", op_hook)


def ops_of(quantized_module: Any) -> Iterator[tuple[Any, list[str]]]:
    """Each op in order, with the names by which the ONNX graph may know it."""
    for output, (_, op) in quantized_module.quant_layers_dict.items():
        yield op, [op.op_instance_name, output]


def hook_conversion(undo: ExitStack, hook: Function) -> None:
    """`hook(node)` is called just before each node's code is made, and with None after the last."""
    original = Converter.trace_progress

    def trace_progress(configuration: Any, index: int, nodes: list[Any]) -> None:
        original(configuration, index, nodes)
        if index == len(nodes) or nodes[index].operation != Operation.Constant:
            hook(nodes[index] if index < len(nodes) else None)

    Patch(undo, Converter, "trace_progress").apply(staticmethod(trace_progress))


def tags_in(node: Any) -> list[str]:
    """Those of the operations that were fused into this one table lookup."""
    subgraph = node.properties.get("kwargs", {}).get("subgraph")
    parts = subgraph.graph.nodes if subgraph else ()
    return [part.tag for part in parts if part.operation == Operation.Generic]


def emit_message(text: str) -> None:
    TraceMessageOp(msg=text)
