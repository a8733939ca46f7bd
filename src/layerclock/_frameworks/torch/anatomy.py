"""What a PyTorch module is made of."""

from __future__ import annotations

from typing import Any

import torch

from layerclock._frameworks.torch import private_torch
from layerclock._frameworks.torch.private_torch import uncompiled
from layerclock._runtime.layer_node import LayerNode


def name_of(model: Any) -> str:
    return type(model).__name__


def is_built(_: Any) -> bool:
    """A module makes its parts in its constructor."""
    return True


def named_parts(holder: Any) -> list[tuple[str, Any]]:
    children = holder.named_children() if isinstance(holder, torch.nn.Module) else ()
    return [(name.replace("/", "|"), uncompiled(child)) for name, child in children]


def still_holds(holder: Any, name: str, module: Any) -> bool:
    child = None if holder is None else private_torch.child_of(holder, name)
    return child is module or uncompiled(child) is module or (holder is not None and "|" in name)


def is_leaf(module: Any) -> bool:
    return whole_because(module) is not None


def whole_because(module: Any) -> str | None:
    """Why the modules in `module` cannot be seen as they run, if they cannot."""
    if isinstance(module, torch.jit.ScriptModule):
        return "TorchScript"
    if isinstance(module, torch.nn.DataParallel) and len(module.device_ids) > 1:
        return "DataParallel"
    return None


def count_params(holder: Any) -> int:
    parameters = holder.parameters() if isinstance(holder, torch.nn.Module) else ()
    return sum(each.numel() for each in parameters if not torch.nn.parameter.is_lazy(each))


def caveat_for(node: LayerNode) -> str | None:
    if cause := whole_because(node.layer()):
        return f"runs under {cause}, so it is timed as a whole"
    if any(below.called for below in (node, *node.descendants())):
        return None
    if any(whole_because(above.layer()) for above in node.ancestors()):
        return "lies in a module that is timed as a whole"
    if private_torch.graphs_compiled():
        return "is never called, or torch.compile hides it: any time of its own goes to its caller"
    return "is never called: any work with its weights goes to the layer that does it"
