"""Every private name of Inductor, the part of `torch.compile` that fuses ops and writes kernels."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, Protocol

import torch

from layerclock._frameworks.patching import Function, patch

_PATTERNS = ("LoweringPatternEntry", "GraphPatternEntry", "ReplacementPatternEntry")


class Listener(Protocol):
    """Hears of one program as Inductor writes it."""

    def before_kernel(self, origins: list[Any], may_hold_product: bool) -> None: ...
    def finish(self) -> None: ...


class Wrapper:
    """The Python function that launches a program's kernels, while it is being written."""

    def __init__(self, scheduler: Any, lowering: Any) -> None:
        self._scheduler, self._lowering = scheduler, lowering
        self.graph_module, self.is_backward = lowering.module, bool(lowering.is_backward)

    @property
    def can_hold_markers(self) -> bool:
        """Its lines must be Python that runs in each step, on one stream, and not in a branch."""
        from torch._inductor import config
        from torch._inductor.graph import SubgraphLowering

        lowering = self._lowering
        is_replayed = config.triton.cudagraphs and lowering.device_types != {"cpu"}
        is_python = not (lowering.cpp_wrapper or lowering.aot_mode or lowering.fx_wrapper)
        has_streams = getattr(self._scheduler, "_has_multi_stream_nodes", bool)()
        has_streams |= len(lowering.device_idxs) > 1
        is_inner = isinstance(lowering, SubgraphLowering)
        return is_python and not (is_replayed or has_streams or is_inner)

    def add_line(self, line: str) -> None:
        self._scheduler.flush()  # on the CPU, neighbouring kernels would be one C++ function
        self._lowering.wrapper_code.writeline(line)

    def add_global_line(self, line: str) -> None:
        self._lowering.wrapper_code.header.writeline(line)

    def output_names(self) -> list[str | None]:
        """For each of the graph's results, the variable that holds its storage."""
        return [each.maybe_get_name() for each in self._lowering.graph_outputs]


def install(
    undo: ExitStack,
    listener_for: Callable[[Wrapper], Listener | None],
    cache_key: Callable[[Any], str | None],
    before_replacing: Callable[[Sequence[Any]], Callable[[], None] | None],
) -> None:
    from torch._inductor import pattern_matcher
    from torch._inductor.codecache import FxGraphHashDetails
    from torch._inductor.scheduler import NopKernelSchedulerNode, Scheduler
    from torch._inductor.virtualized import V

    listeners: dict[int, Listener] = {}

    def write_program(original: Function, scheduler: Any) -> Any:
        if (listener := listener_for(Wrapper(scheduler, V.graph))) is None:
            return original(scheduler)
        try:
            listeners[id(scheduler)] = listener
            result = original(scheduler)
        finally:
            del listeners[id(scheduler)]
        listener.finish()
        return result

    def write_kernel(original: Function, scheduler: Any, kernel: Any) -> Any:
        listener = listeners.get(id(scheduler))
        if listener and not (isinstance(kernel, NopKernelSchedulerNode) or _only_unpacks(kernel)):
            listener.before_kernel(_origins(kernel), kernel.is_extern() or kernel.is_template())
        return original(scheduler, kernel)

    def gather_key(original: Function, details: Any, gm: Any, *args: Any, **kwargs: Any) -> None:
        """All attributes go into the key, of the FX graph cache and of AOTAutograd's alike."""
        original(details, gm, *args, **kwargs)
        if gm is not None and (key := cache_key(gm)):
            details.layerclock = key

    def replace(original: Function, entry: Any, match: Any, *args: Any) -> Any:
        afterwards = before_replacing(match.nodes)
        result = original(entry, match, *args)
        if afterwards:
            afterwards()
        return result

    patch(undo, FxGraphHashDetails, "__init__", gather_key)
    patch(undo, Scheduler, "enter_context", write_kernel)
    patch(undo, Scheduler, "codegen", write_program)
    for name in _PATTERNS:
        patch(undo, getattr(pattern_matcher, name), "apply", replace)


def _only_unpacks(kernel: Any) -> bool:
    return type(kernel.node).__name__ == "MultiOutput"


def _origins(kernel: Any) -> list[Any]:
    """The ops of the graph that it stands for. A library's call also names those of its inputs."""
    if kernel.is_extern() and (own := getattr(kernel.node, "fx_node", None)) is not None:
        return [own]
    parts = (each.node for each in kernel.get_nodes() if each.node is not None)
    return list({origin: None for part in parts for origin in part.get_origins()})


def is_view(node: Any) -> bool:
    """It moves no data."""
    is_reshape = node.target in (operator.getitem, torch.ops.aten._unsafe_view.default)
    return is_reshape or bool(getattr(node.target, "is_view", False))


def finishes_its_input(node: Any) -> bool:
    """It adds up the gradients of a tensor with several uses, or stores a mutated input."""
    is_last_step = node.meta.get("is_gradient_acc") or node.target is torch.ops.aten.copy_.default
    return bool(is_last_step and node.all_input_nodes)


def aliased_input(node: Any) -> Any:
    """The argument whose storage its result has, if it is a view or works in place."""
    returns = getattr(getattr(node.target, "_schema", None), "returns", ())
    is_alias = is_view(node) or any(each.alias_info for each in returns)
    return node.args[0] if is_alias and node.args else None


def call_of(node: Any) -> tuple[str, str, list[Any]]:
    """Its name, its overload and all its arguments, as the dispatcher would get them."""
    if not isinstance(node.target, torch._ops.OpOverload):
        name = str(getattr(node.target, "__name__", node.target))
        is_higher_order = isinstance(node.target, torch._ops.HigherOrderOperator)
        return "higher_order::" * is_higher_order + name, "", node.all_input_nodes
    schema = node.target._schema
    rest = (node.kwargs.get(x.name, x.default_value) for x in schema.arguments[len(node.args) :])
    return schema.name, schema.overload_name, [*node.args, *rest]


def size_formula(size: Any) -> int | str:
    """A dynamic size is Python code, in the symbols that the program has as variables."""
    from torch.utils._sympy.printers import PythonPrinter

    return size if isinstance(size, int) else str(PythonPrinter().doprint(size.node.expr))


def size_hint(size: Any) -> int:
    """`int` would fix a dynamic size."""
    return size if isinstance(size, int) else int(size.node.hint or 1)
