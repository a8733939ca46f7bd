"""The memory that comes with each weight: its gradient, and what optimizers keep for it."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch

from layerclock._frameworks.torch import anatomy, private_torch
from layerclock._frameworks.torch.tensors import tensors_in
from layerclock._model.work import Memory
from layerclock._runtime.layer_node import LayerNode


class TrainingMemory:
    """An optimizer or a gradient may be gone by the report, so each is measured as it appears."""

    def __init__(self) -> None:
        # With the number of weights that each had a state for.
        self._optimizers: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._states: dict[int, int] = {}  # bytes, by the id of the weight
        self._sparse_gradients: dict[int, int] = {}

    def note(self, optimizer: Any) -> None:
        """Before and after its step."""
        state = getattr(optimizer, "state", None)
        if isinstance(state, Mapping) and self._optimizers.get(optimizer) != len(state):
            self._optimizers[optimizer] = len(state)
            self._states |= _states_in(optimizer)

    def note_gradients(self, model: Any) -> None:
        """After a backward pass."""
        for weight in anatomy.weights_of(model):
            if weight.is_leaf and weight.grad is not None and weight.grad.is_sparse:
                self._sparse_gradients[id(weight)] = _bytes_of(weight.grad)

    def added_to(
        self, holders: Mapping[Hashable, tuple[LayerNode, Memory]], model: Any
    ) -> Iterator[tuple[LayerNode, Memory]]:
        self._states |= sum(map(_states_in, list(self._optimizers)), Counter())
        for key, weight in {id(each): each for each in anatomy.weights_of(model)}.items():
            if key in holders:
                node, memory = holders[key]
                size = _bytes_of(weight)
                gradient = self._sparse_gradients.get(key, size) * bool(memory.gradients)
                state = memory.optimizer + self._states.get(key, 0)
                yield node, replace(memory, weights=size, gradients=gradient, optimizer=state)


def _states_in(optimizer: Any) -> Counter[int]:
    states = list(optimizer.state.items())
    return Counter({id(x): sum(map(_bytes_of, tensors_in(state))) for x, state in states})


def _bytes_of(tensor: Any) -> int:
    is_sparse = tensor.layout is torch.sparse_coo
    parts = private_torch.sparse_parts(tensor) if is_sparse else [private_torch.local_part(tensor)]
    return sum(each.numel() * each.element_size() for each in parts)
