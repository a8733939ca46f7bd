"""Learn which call of which module made each node of the ONNX graph.

A node's name cannot say: `/act_1/Relu` is of a module `act_1`, or of the second call of `act`.
"""

from __future__ import annotations

import re
import weakref
from contextlib import ExitStack
from typing import Any, NamedTuple, TypeAlias

from layerclock._frameworks.concrete import private_concrete
from layerclock._frameworks.patching import Function
from layerclock._frameworks.torch.tensors import output_shape_of

Chain: TypeAlias = tuple["weakref.ref[Any]", ...]  # the modules under way, outermost first

_CALL = re.compile(r"layerclock(\d+)::")


class Call(NamedTuple):
    chain: Chain
    output_shape: Any = None


class Scopes:
    """Follows the export until `undo` closes."""

    def __init__(self, undo: ExitStack) -> None:
        self.calls: list[Call] = []
        self._chain: Chain = ()
        self._graph: Any = None
        private_concrete.hook_export(undo, self._call_module, self._make_graph)

    def chains(self) -> dict[str, Chain]:
        """By the name of a node, and by that of each of its outputs, which outlasts fusing."""
        chains: dict[str, Chain] = {}
        for names, scope in private_concrete.scoped_names(self._graph):
            if numbers := _CALL.findall(scope):
                chains |= dict.fromkeys(names, self.calls[int(numbers[-1])].chain)
        return chains

    def _call_module(self, original: Function, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        outer, number = self._chain, len(self.calls)
        self._chain = (*outer, weakref.ref(module))
        self.calls.append(Call(self._chain))
        private_concrete.set_scope_class(module, f"layerclock{number}")
        try:
            output = original(module, *args, **kwargs)
        finally:
            self._chain = outer
        with private_concrete.not_tracing():
            self.calls[number] = self.calls[number]._replace(output_shape=output_shape_of(output))
        return output

    def _make_graph(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        made = original(*args, **kwargs)
        self._graph = made[0]
        return made
