"""Find the layers that do nothing, such as `Identity` or a dropout of rate 0."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from layerclock import _core
from layerclock._frameworks.torch import anatomy, private_torch
from layerclock._runtime.layer_tree import LayerTree
from layerclock._runtime.registry import guarded


class State(NamedTuple):
    """What changes when a layer works in place, or takes a gradient's path beside its result."""

    version: int | None  # of its input
    next_node: int


@guarded
def state_of(args: Any) -> State | None:
    if not (args and type(args[0]) is torch.Tensor):
        return None
    return State(private_torch.version_of(args[0]), private_torch.next_node_number())


def was_idle(module: Any, args: Any, output: Any, before: State | None) -> bool | None:
    """None if this call does not show it."""
    if not (args and output is args[0]):
        return False
    if type(module) is torch.nn.Identity or type(module).__module__ == torch.nn.Dropout.__module__:
        return not (module.training and getattr(module, "p", 0))
    if before is None or before.version is None:
        return None
    buffers = module.buffers() if isinstance(module, torch.nn.Module) else ()
    return before == state_of(args) and not [*anatomy.weights_of(module), *buffers]


def look_again(tree: LayerTree) -> None:
    """As training begins, in which a dropout does something. The cursor looks at no output."""
    if any(node.returns_input for node in tree.root.descendants()):
        _core.forget_calls()
