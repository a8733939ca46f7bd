"""Every private name of Dynamo, the part of `torch.compile` that traces Python into graphs."""

from __future__ import annotations

import inspect
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch

from layerclock._frameworks.patching import Function, Patch, patch
from layerclock._frameworks.torch import private_torch
from layerclock._runtime.registry import guarded

MODULE = "torch._dynamo"
FIRST_RELEASE = (2, 10)  # before it, no label reaches the backward graph

# An attribute of a graph under way: the source of each entry of its ops' "nn_module_stack". The
# name in the entry is shortened, and cannot be evaluated.
_CALLED = "layerclock_called"
_INLINED_OPS = ("tag_activation_checkpoint", "autograd_function_apply", "wrap")
_LOSS_FUNCTIONS = " ".join(private_torch.PHASE_FUNCTIONS["loss"].values()).split()
_IN_LOSS = re.compile(rf", in ({'|'.join(_LOSS_FUNCTIONS)})\n")


class Source(NamedTuple):
    """How the compiled function reaches a module, as expressions like `L['self'].layers[0]`."""

    module: str
    anchor: str  # the first module on the way there. It decides which the others are.


class Trace:
    """One frame while Dynamo traces it."""

    def __init__(self, output: Any) -> None:
        self.globals: dict[str, Any] = output.global_scope
        self._variables = {"L": output.local_scope, "G": self.globals}
        self._called = vars(output).get(_CALLED, {})
        self._sources: dict[tuple[str, str], Source] = {}

    def calls_around(self, node: Any) -> Iterator[tuple[str, Source]]:
        """Outermost first, each with a key that tells it from other calls of that module."""
        for key, (name, _) in node.meta.get("nn_module_stack", {}).items():
            if (source := self._called.get((key, name))) is not None:
                if (key, name) not in self._sources:
                    self._sources[key, name] = Source(source.name, self._anchor_of(source))
                yield f"{key} {name}", self._sources[key, name]

    def optimizer(self) -> str | None:
        """The expression for the optimizer, if the frame is one of its methods or their wrapper."""
        for expression in ("L['self']", "L['args'][0]"):
            with suppress(LookupError, TypeError):
                if isinstance(evaluate(expression, self._variables), torch.optim.Optimizer):
                    return expression
        return None

    def _anchor_of(self, source: Any) -> str:
        way = [source]
        while hasattr(way[-1], "base"):
            way.append(way[-1].base)
        names = (each.name for each in reversed(way))
        is_module = (x for x in names if isinstance(evaluate(x, self._variables), torch.nn.Module))
        return str(next(is_module, source.name))


def install(undo: ExitStack, compile_graph: Callable[[Function, Any, Trace], Function]) -> None:
    """`compile_graph(compile, graph, trace)` gives what runs in the graph's place."""
    from torch._dynamo.output_graph import OutputGraph
    from torch._dynamo.variables import nn_module

    def call_backend(original: Function, output: Any, graph: Any, *args: Any) -> Any:
        if output.export or output.package is not None:  # what is saved must hold nothing of ours
            return original(output, graph, *args)
        return compile_graph(partial(original, output, graph, *args), graph, Trace(output))

    patch(undo, nn_module, "record_nn_module_stack", _record_call)
    patch(undo, OutputGraph, "call_user_compiler", call_backend)
    # Dynamo takes a short cut through the `__call__` that it knows, which also saves it guards.
    stock_call = Patch(undo, nn_module, "unpatched_nn_module_call")
    stock_call.original = private_torch.stock_call()  # it may have been imported with our hook on
    stock_call.apply(torch.nn.Module.__call__)


@contextmanager
def _record_call(original: Function, *args: Any, **kwargs: Any) -> Iterator[None]:
    with original(*args, **kwargs):
        _note_source(*args, **kwargs)
        yield


@guarded
def _note_source(module_key: str, source: Any, tx: Any, mod: Any) -> None:
    key, (name, _) = next(reversed(tx.nn_module_stack.items()))
    vars(tx.output).setdefault(_CALLED, {})[key, name] = source


def forget_compiled_code() -> None:
    """Unlike `torch.compiler.reset`, this keeps what Dynamo has learnt of dynamic shapes."""
    if frames := sys.modules.get("torch._dynamo.convert_frame"):
        with frames.compile_lock:
            for reference in frames.input_codes.seen + frames.output_codes.seen:
                if code := reference():
                    torch._C._dynamo.eval_frame.reset_code(code)


def evaluate(expression: str, variables: dict[str, Any]) -> Any:
    """As Dynamo's own guards do."""
    return eval(_compiled(expression), _guard_helpers(), variables)


@cache
def _compiled(expression: str) -> CodeType:
    return compile(expression, "<module source>", "eval")


@cache
def _guard_helpers() -> dict[str, Any]:
    from torch._dynamo.guards import _get_closure_vars

    return dict(_get_closure_vars())


@contextmanager
def variables_of_caller(its_globals: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Those of the function that Dynamo has rewritten to call the graph that starts now."""
    frame = sys._getframe()
    while frame.f_globals is not its_globals and frame.f_back:
        frame = frame.f_back
    with locals_of(frame) as its_locals:
        yield {"L": its_locals, "G": its_globals}


@contextmanager
def locals_of(frame: FrameType) -> Iterator[dict[str, Any]]:
    its_locals = frame.f_locals
    try:
        yield its_locals
    finally:
        # Up to Python 3.12 this is a copy, which would keep tensors alive as long as the frame.
        if type(its_locals) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
            its_locals.clear()


def inlined_graphs(module: Any, node: Any) -> list[Any]:
    """The subgraphs of an op that AOTAutograd replaces with them."""
    if not str(getattr(node.target, "__name__", "")).startswith(_INLINED_OPS):
        return []
    parts = (getattr(module, x.target, None) for x in node.all_input_nodes if x.op == "get_attr")
    return [each for each in parts if isinstance(each, torch.fx.GraphModule)]


def is_in_loss(node: Any) -> bool:
    return bool(_IN_LOSS.search(node.meta.get("stack_trace") or ""))


def is_in_compiled_autograd() -> bool:
    module = sys.modules.get("torch._dynamo.compiled_autograd")
    return bool(getattr(module, "in_compiled_autograd_region", False))


def is_compiled_node(node: Any) -> bool:
    """Whether this autograd node runs a compiled backward pass."""
    return hasattr(getattr(node, "_forward_cls", None), "_aot_id")


running_node: Callable[[], Any] = torch._C._current_autograd_node
