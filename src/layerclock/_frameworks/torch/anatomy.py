"""What a PyTorch module is made of. It may hold Keras layers, and one of those may hold it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from layerclock._frameworks.keras import anatomy as keras_anatomy
from layerclock._frameworks.keras.library import libraries
from layerclock._frameworks.torch import private_torch
from layerclock._frameworks.torch.private_torch import uncompiled
from layerclock._runtime.layer_node import LayerNode
from layerclock._runtime.weights import Weight


def name_of(model: Any) -> str:
    return keras_anatomy.name_of(model) if libraries.of(model) else type(model).__name__


def is_built(model: Any) -> bool:
    """A module makes its parts in its constructor."""
    return not libraries.of(model) or keras_anatomy.is_built(model)


def named_parts(holder: Any) -> list[tuple[str, Any]]:
    if library := libraries.of(holder):
        if isinstance(holder, library.module.layers.TorchModuleWrapper):
            return [("module", uncompiled(holder.module))]
        return keras_anatomy.named_parts(holder)
    children = holder.named_children() if isinstance(holder, torch.nn.Module) else ()
    return [(name.replace("/", "|"), uncompiled(child)) for name, child in children]


def names_its_parts(holder: Any) -> bool:
    """A Keras layer has its name from itself, so no change to its holder renames it."""
    return libraries.of(holder) is None


def still_holds(holder: Any, name: str, module: Any) -> bool:
    if not names_its_parts(holder):
        return True
    child = None if holder is None else private_torch.child_of(holder, name)
    return child is module or uncompiled(child) is module or (holder is not None and "|" in name)


def is_leaf(module: Any) -> bool:
    return whole_because(module) is not None or keras_anatomy.is_leaf(module)


def whole_because(module: Any) -> str | None:
    """Why the modules in `module` cannot be seen as they run, if they cannot."""
    if isinstance(module, torch.jit.ScriptModule):
        return "TorchScript"
    if isinstance(module, torch.nn.DataParallel) and len(module.device_ids) > 1:
        return "DataParallel"
    return None


def weights_of(holder: Any) -> Iterator[Any]:
    """One may come twice. Keras's own list has those that a layer has not registered yet."""
    if library := libraries.of(holder):
        yield from (each.value for each in library.weights_of(holder))
    elif isinstance(holder, torch.nn.Module):
        yield from holder.parameters(recurse=not libraries)
        for child in holder.children() if libraries else ():
            yield from weights_of(child)


def count_params(holder: Any) -> int:
    if libraries.of(holder):
        return keras_anatomy.count_params(holder)
    weights = {id(each): each for each in weights_of(holder)}.values()
    return sum(each.numel() for each in weights if not torch.nn.parameter.is_lazy(each))


def weights_in(holder: Any) -> list[Weight]:
    return [
        Weight.of(id(each), each.numel() * each.element_size(), each.requires_grad)
        for each in weights_of(holder)
        if not torch.nn.parameter.is_lazy(each)
    ]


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
