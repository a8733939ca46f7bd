"""List the module calls in a graph that Dynamo has traced, and label its ops with them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from layerclock._frameworks.torch.compiled import labels, private_dynamo
from layerclock._frameworks.torch.compiled.private_dynamo import Source, Trace
from layerclock._model.records import Shape


class Call(NamedTuple):
    source: Source
    parent: int | None  # the number of the call that makes it


class Group(NamedTuple):
    """Ops that follow each other in the source, within the same call."""

    call: int | None  # None for the compiled function's own code
    starts_call: bool = False
    is_loss: bool = False  # in a function that is the phase `loss`


class Outline:
    """Making it labels the ops, unless they are all the compiled function's own and not counted."""

    def __init__(self, module: Any, trace: Trace, is_counted: bool) -> None:
        self.calls: list[Call] = []
        self.groups = [Group(None)]
        self._trace = trace
        self._numbers: dict[tuple[str, ...], int] = {}  # of the calls, by their stack of keys
        stacks = {node: self._calls_around(node) for node in _ops_in_order(module)}
        self.has_loss = any(map(private_dynamo.is_in_loss, stacks))
        self.has_owners = bool(self.calls) or self.has_loss
        started: set[int] = set()
        for node in labels.all_nodes(module):
            labels.set_label(node, None)  # the graph may be traced from one that was labelled
        for node, stack in stacks.items() if self.has_owners or is_counted else ():
            self.groups += [Group(call, True) for call in stack if call not in started]
            started.update(stack)
            group = Group(stack[-1] if stack else None, False, private_dynamo.is_in_loss(node))
            if group != self.groups[-1]._replace(starts_call=False):
                self.groups.append(group)
            labels.set_label(node, labels.Label((len(self.groups) - 1,)))
        self.output_shapes = _output_shapes(stacks)
        del self._trace  # it holds the frame's tensors

    def _calls_around(self, node: Any) -> list[int]:
        """Outermost first."""
        stack: list[int] = []
        keys: tuple[str, ...] = ()
        for key, source in self._trace.calls_around(node):
            if (keys := (*keys, key)) not in self._numbers:
                self._numbers[keys] = len(self.calls)
                self.calls.append(Call(source, stack[-1] if stack else None))
            stack.append(self._numbers[keys])
        return stack


def _ops_in_order(module: Any) -> Iterator[Any]:
    """With those of a checkpoint and the like, which the compiler takes into the graph itself.

    A branch or a loop stays one op, so the modules in it are its caller's work.
    """
    for node in module.graph.nodes:
        if node.op.startswith("call_"):
            for inner in private_dynamo.inlined_graphs(module, node):
                yield from _ops_in_order(inner)
            yield node


def _output_shapes(stacks: dict[Any, list[int]]) -> dict[int, Shape]:
    """Of the calls of which just one result is used. A size that is dynamic is None."""
    results: dict[int, list[Any]] = {}
    for node, stack in stacks.items():
        if isinstance(value := node.meta.get("example_value"), torch.Tensor):
            for call in stack:
                if any(call not in stacks.get(user, ()) for user in node.users):
                    results.setdefault(call, []).append(value)
    return {
        call: tuple(size if isinstance(size, int) else None for size in values[0].shape)
        for call, values in results.items()
        if len(values) == 1 and not values[0].is_nested
    }
