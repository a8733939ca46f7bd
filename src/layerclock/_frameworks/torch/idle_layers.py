"""Find the layers that do nothing, such as `Identity` or a dropout of rate 0."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from layerclock import _core
from layerclock._frameworks.torch import anatomy, private_torch
from layerclock._runtime.layer_node import LayerNode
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


class IdleLayers:
    """A dropout does nothing in inference. So once a model trains, only training shows it."""

    def __init__(self, tree: LayerTree) -> None:
        self._tree, self._has_trained = tree, False
        self._working: set[tuple[LayerNode, int]] = set()  # with the id of its layer

    def note_call(self) -> None:
        if not self._has_trained and self._is_training():
            self._has_trained = True
            for node in self._tree.root.descendants():
                if node.returns_input:
                    node.returns_input = False
                    _core.forget_calls()  # a call that the cursor repeats is not looked at

    def judge(self, node: LayerNode, was_idle: bool | None) -> bool:
        if was_idle is False:
            self._working.add((node, node.layer_id))
        if (node, node.layer_id) in self._working:
            return False
        is_telling = was_idle and (self._is_training() or not self._has_trained)
        return bool(is_telling) or node.returns_input

    def _is_training(self) -> bool:
        return torch.is_grad_enabled() and getattr(self._tree.root.layer(), "training", True)
