"""Make a module again with other arguments, or for an input of another size."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from layerclock._frameworks.constructors import Constructors

_INPUT_SIZES = ("in_channels", "in_features", "num_features", "num_channels", "input_size")
_CHANNELS_FIRST = ("in_channels", "num_features", "num_channels", "kernel_size", "output_size")


_CONSTRUCTORS = Constructors(
    lambda name: name in ("device", "dtype"),
    lambda value: isinstance(value, torch.nn.Module),
    torch.is_tensor,
)
check_arguments = _CONSTRUCTORS.check


def is_channels_first(layer: Any) -> bool:
    """As its first part that has weights or a window is."""
    for module in layer.modules():
        if any(hasattr(module, name) for name in _CHANNELS_FIRST):
            return True
        if next(module.parameters(recurse=False), None) is not None:
            return False
    return False


def fitted(layer: Any, changes: Mapping[str, Any], shape: tuple[int, ...] | None) -> Any:
    """`layer` itself, unless it must change or its weights do not fit an input of this shape."""
    channels = shape[1 if is_channels_first(layer) else -1] if shape and len(shape) > 1 else None
    for name in (
        each for each in _INPUT_SIZES if each in _CONSTRUCTORS.parameters(layer) and channels
    ):
        if getattr(layer, name, channels) not in (channels, 0):  # 0 is a lazy module's
            changes = {name: channels, **changes}
    if not changes:
        return layer
    made = type(layer)(**_CONSTRUCTORS.arguments(layer, changes))
    weight = next(layer.parameters(), None)
    return made if weight is None else made.to(weight.device, weight.dtype)
