"""Find a model's weights among the inputs of a program, and what its optimizer does for each.

A program's inputs have no names. A weight is one that a layer reads, and of the size of one that
the layer holds.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from layerclock._frameworks.jax.dataflow import Array, Dataflow, FlowOp
from layerclock._model.work import Memory
from layerclock._runtime.attribution import Attribution
from layerclock._runtime.layer_node import LayerNode


class Parameter(NamedTuple):
    key: Hashable  # among the holders
    node: LayerNode
    is_sure: bool  # else the layer that reads it has several parts that might hold it


class Parameters:
    def __init__(
        self,
        flow: Dataflow,
        attributions: Sequence[Attribution | None],
        holders: Mapping[Hashable, tuple[LayerNode, Memory]],
    ) -> None:
        """`attributions` are by the number of an op, and None outside steps."""
        self._flow, self._holders = flow, holders
        self._ops = [(op, at) for op in flow.ops if (at := attributions[op.place.op])]
        self._updates = [op for op, at in self._ops if at.payer.phase == "optimizer"]
        self._links: dict[Array, Array] = {}
        for arrays in map(_arrays_of, self._updates):
            for each in arrays:
                self._links[self._chain_of(each)] = self._chain_of(arrays[0])
        self._is_apart = not any(at.caller for _, at in self._ops)  # it only updates
        self.weights = self._match_results() if self._is_apart else self._find_weights()
        self._in_chain: dict[Array, list[Array]] = {}
        for each in self.weights:
            self._in_chain.setdefault(self._chain_of(each), []).append(each)

    def updated_layers(self) -> dict[int, LayerNode]:
        """By the number of an op of the optimizer, the one layer whose weights it works on."""
        owners: dict[int, set[LayerNode | None]] = {}
        for op in self._updates:
            for array in _arrays_of(op)[:1]:
                weights = [self.weights[x] for x in self._in_chain.get(self._chain_of(array), ())]
                nodes = {each.node if each.is_sure else None for each in weights} or {None}
                owners.setdefault(op.place.op, set()).update(nodes)
        return {op: x for op, nodes in owners.items() if len(nodes) == 1 for x in nodes if x}

    def training_memory(self) -> dict[Hashable, Memory]:
        """A weight's state is the rest of its chain. With no gradient, it is frozen."""
        if not self._updates:
            return {}
        state, from_gradients = Counter[Array](), set[Array]()
        for each in self._flow.outputs if self._is_apart else self._flow.inputs:
            state[self._chain_of(each)] += each.bytes * (each not in self.weights)
        for op, at in self._ops:
            if at.payer.backward or any(array in from_gradients for array, _ in op.reads):
                from_gradients.update(array for array, _ in op.writes)
        read = (array for op in self._updates for array, _ in op.reads)
        trained = {self._chain_of(each) for each in read if each in from_gradients}
        memory = {}
        for chain, weights in self._in_chain.items():
            whole = sum(each.bytes for each in weights) or 1
            for each in weights:
                gradients = each.bytes * (chain in trained or each.is_scalar or self._is_apart)
                share = state[chain] * each.bytes // whole
                memory[self.weights[each].key] = Memory(each.bytes, gradients, share)
        return memory

    def _find_weights(self) -> dict[Array, Parameter]:
        readers: dict[Array, dict[LayerNode, None]] = {}
        for op, at in self._ops:
            if at.caller is not None:
                for array, _ in op.reads:
                    readers.setdefault(array.original, {})[at.caller] = None
        unclaimed: dict[tuple[LayerNode, int], list[Hashable]] = {}  # by a holder or one above it
        for key, (node, memory) in self._holders.items():
            for each in (node, *node.ancestors()):
                unclaimed.setdefault((each, memory.weights), []).append(key)

        found, claimed = dict[Array, Parameter](), set[Hashable]()
        # A batch or a moving average may have the size of a weight, but no optimizer reads it.
        inputs = sorted(self._flow.inputs, key=lambda each: each not in self._links)
        for is_own in (True, False):
            for array in (each for each in inputs if each not in found):
                for node in readers.get(array, ()):
                    keys = unclaimed.get((node, array.bytes), [])
                    keys = [x for x in keys if self._holders[x][0] is node] if is_own else keys
                    if (key := next((x for x in keys if x not in claimed), None)) is not None:
                        is_sure = len({self._holders[x][0] for x in keys}) == 1
                        found[array] = Parameter(key, self._holders[key][0], is_sure)
                        claimed.add(key)
                        break
        return found

    def _match_results(self) -> dict[Array, Parameter]:
        """A chain's largest result has its weight's size. Unless all fit, it is another model."""
        results = sorted((x for x in self._flow.outputs if x in self._links), key=lambda x: x.bytes)
        keys: dict[int, list[Hashable]] = {}
        for key, (_, memory) in self._holders.items():
            keys.setdefault(memory.weights, []).append(key)
        sure = {size for size, x in keys.items() if len({self._holders[k][0] for k in x}) == 1}
        found = {}
        for array in {self._chain_of(each): each for each in results}.values():
            if not keys.get(array.bytes):
                return {}
            key = keys[array.bytes].pop(0)
            found[array] = Parameter(key, self._holders[key][0], array.bytes in sure)
        return found

    def _chain_of(self, array: Array) -> Array:
        """One array stands for all that the optimizer's ops link to it, other than by scalars."""
        while (link := self._links.get(array, array)) is not array:
            self._links[array] = array = self._links.get(link, link)
        return array


def _arrays_of(op: FlowOp) -> list[Array]:
    return [array for array, _ in (*op.reads, *op.writes) if not array.is_scalar]
