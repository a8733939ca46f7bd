"""Make a module again with other arguments. Stock modules keep theirs as attributes."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

import torch

from layerclock._errors import LayerclockError, UnknownNameError, suggest

_INPUT_SIZES = ("in_channels", "in_features", "num_features", "num_channels", "input_size")
_CHANNELS_FIRST = ("in_channels", "num_features", "num_channels", "kernel_size", "output_size")


def check_arguments(layer: Any, names: list[str]) -> None:
    known = list(_parameters(layer)) if names else []
    for name in (each for each in names if each not in known):
        raise UnknownNameError(f"{type(layer).__name__} takes no {name!r}. {suggest(name, known)}")
    if names:
        _arguments(layer, dict.fromkeys(names))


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
    for name in (each for each in _INPUT_SIZES if each in _parameters(layer) and channels):
        if getattr(layer, name, channels) not in (channels, 0):  # 0 is a lazy module's
            changes = {name: channels, **changes}
    if not changes:
        return layer
    made = type(layer)(**_arguments(layer, changes))
    weight = next(layer.parameters(), None)
    return made if weight is None else made.to(weight.device, weight.dtype)


def _parameters(layer: Any) -> dict[str, inspect.Parameter]:
    parameters = inspect.signature(type(layer)).parameters
    named = (x for x in parameters.values() if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD))
    return {each.name: each for each in named if each.name not in ("device", "dtype")}


def _arguments(layer: Any, changes: Mapping[str, Any]) -> dict[str, Any]:
    arguments = dict(changes)
    for name, parameter in _parameters(layer).items():
        if name in changes or name.startswith("_"):
            continue
        value = getattr(layer, name, _MISSING)
        if isinstance(parameter.default, bool) and (value is None or torch.is_tensor(value)):
            value = value is not None  # as `bias` is kept
        if value is _MISSING or isinstance(value, torch.nn.Module):
            raise LayerclockError(
                f"{type(layer).__name__} does not keep its argument {name!r}, so it cannot be made "
                "again. Pass its class, or a function that makes it, with all arguments."
            )
        arguments[name] = value
    return arguments


_MISSING = object()
