"""Find the tensors in a module's arguments and results, and their shapes."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np
import torch

from layerclock._model.records import Shape
from layerclock._runtime.registry import guarded


def shape_of(value: Any) -> Shape | None:
    is_plain = isinstance(value, torch.Tensor) and not value.is_nested
    return tuple(map(int, value.shape)) if is_plain or isinstance(value, np.ndarray) else None


def output_shape_of(output: Any) -> Any:
    if isinstance(output, torch.Tensor):
        return shape_of(output)
    shapes = tuple(map(shape_of, tensors_in(output)))
    return shapes[0] if len(shapes) == 1 else shapes or None


def tensors_in(value: Any, depth: int = 3, kind: type = torch.Tensor) -> list[Any]:
    if isinstance(value, kind):
        return [value]
    if dataclasses.is_dataclass(value) and not isinstance(value, dict | type):
        value = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    parts = value.values() if isinstance(value, dict) else value
    if not (depth and isinstance(value, dict | list | tuple)):
        return []
    return [each for part in parts for each in tensors_in(part, depth - 1, kind)]


@guarded
def batch_in(arguments: Any) -> Any:
    """A tabular model's categorical columns may be an empty tensor, which says nothing.

    A Keras model also takes NumPy arrays.
    """
    if not (tensors := tensors_in(arguments)):
        return next(iter(tensors_in(arguments, kind=np.ndarray)), None)
    return next((each for each in tensors if each.numel()), tensors[0] if tensors else None)
