"""One module alone, set up as it would run inside a model."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch

from layerclock._frameworks.torch import layer_copy
from layerclock._frameworks.torch.isolated_run import (
    IsolatedRun,
    call,
    restoring_random_state,
    stand_in_loss,
)
from layerclock._frameworks.torch.tensors import tensors_in
from layerclock._microbench.runner import Settings

_DEFAULT_BATCH = 32


class Holder(torch.nn.Module):  # type: ignore[misc]
    """Stands for the model, which has no row of its own."""

    def __init__(self, name: str, layer: Any, call: Callable[[Any, Any], Any]) -> None:
        super().__init__()
        self.add_module(name, layer)
        self._call_layer = call

    def forward(self, inputs: Any) -> Any:
        return self._call_layer(next(self.children()), inputs)


class ModuleBench(IsolatedRun):
    def __init__(self, undo: ExitStack, holder: Holder, inputs: Any, settings: Settings) -> None:
        def loss() -> Any:
            return stand_in_loss(
                holder(_fresh(inputs, settings.training and settings.input_gradient))
            )

        self.bytes = sum(each.nbytes for each in (*tensors_in(inputs), *holder.parameters()))
        with ExitStack() as own:
            super().__init__(own, holder, loss, settings.training)
            self.step()
            undo.enter_context(own.pop_all())


class Runner:
    """The `LayerRunner` of modules."""

    check_arguments = staticmethod(layer_copy.check_arguments)
    is_channels_first = staticmethod(layer_copy.is_channels_first)
    restoring_random_state = staticmethod(restoring_random_state)

    def bench(
        self, undo: ExitStack, layer: Any, changes: Mapping[str, Any], settings: Settings
    ) -> ModuleBench:
        """It times a copy, so that the points of a sweep can all be ready at once."""
        if settings.execution not in (None, "eager"):
            raise ValueError(
                f"PyTorch is timed in eager mode, not {settings.execution!r}. Leave execution out."
            )
        undo.enter_context(restoring_random_state())
        dtype = _dtype(settings.dtype) or _usual_dtype(layer)
        device = next(layer.parameters(), torch.empty(0)).device
        inputs = _generated(settings.input_shape, layer, dtype, device)
        first = next(iter(tensors_in(inputs)), None)
        layer = copy.deepcopy(
            layer_copy.fitted(layer, changes, None if first is None else first.shape)
        )
        layer = layer.to(dtype) if settings.dtype and dtype.is_floating_point else layer
        holder = Holder(type(layer).__name__, layer, call)
        with torch.no_grad():
            holder(_fresh(inputs, False))  # which builds a lazy module
        return ModuleBench(undo, holder, inputs, settings)

    def usual_shape(self, layer: Any) -> Any:
        raise ValueError("A PyTorch module does not know the shape of its input. Pass input_shape.")

    def map_shapes(self, function: Callable[..., Any], given: Any) -> Any:
        return _mapped(lambda each: function(tuple(each)) if _is_shape(each) else each, given)

    def random_values(self, shape: tuple[int, ...], dtype: str, layer: Any) -> Any:
        return _generated(shape, layer, _dtype(dtype), torch.device("cpu"))


def _is_shape(value: Any) -> bool:
    sizes = value if isinstance(value, tuple | list) else [...]
    return all(each is None or isinstance(each, int | np.integer) for each in sizes)


def _mapped(function: Callable[[Any], Any], given: Any) -> Any:
    if isinstance(given, Mapping):
        return {name: _mapped(function, each) for name, each in given.items()}
    if isinstance(given, list | tuple) and not _is_shape(given):
        return [_mapped(function, each) for each in given]
    return function(given)


def _dtype(given: Any) -> Any:
    dtype = getattr(torch, given, given) if isinstance(given, str) else given
    if dtype is not None and not isinstance(dtype, torch.dtype):
        raise ValueError(f"{given!r} is no dtype. Use one such as 'bfloat16' or torch.int64.")
    return dtype


def _embedding_of(layer: Any) -> Any:
    """Its first part with weights, if that looks indices up."""
    weighted = (x for x in layer.modules() if next(x.parameters(recurse=False), None) is not None)
    return first if hasattr(first := next(weighted, None), "num_embeddings") else None


def _usual_dtype(layer: Any) -> Any:
    return torch.int64 if _embedding_of(layer) else next(layer.parameters(), torch.empty(0)).dtype


def _generated(given: Any, layer: Any, dtype: Any, device: Any) -> Any:
    def generate(each: Any) -> Any:
        if not _is_shape(each):
            return torch.as_tensor(each, device=device) if isinstance(each, np.ndarray) else each
        shape = [each[0] or _DEFAULT_BATCH, *each[1:]] if each else []
        if None in shape:
            raise ValueError(f"The input shape {tuple(each)} leaves a size open. Give a number.")
        if dtype.is_floating_point:
            return torch.randn(shape, dtype=dtype, device=device)
        count = getattr(_embedding_of(layer), "num_embeddings", 2)
        return torch.randint(count, shape, dtype=dtype, device=device)

    return _mapped(generate, given)


def _fresh(inputs: Any, with_gradient: bool) -> Any:
    """As in a model, an op has just made each, and the layer may overwrite it."""

    def fresh(each: Any) -> Any:
        if not (torch.is_tensor(each) and each.is_floating_point()):
            return each
        return each.detach().requires_grad_(with_gradient).clone()

    return _mapped(fresh, inputs)
