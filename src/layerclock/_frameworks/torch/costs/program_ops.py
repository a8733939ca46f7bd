"""The ops of one run of a program that Inductor has compiled. Its kernels are not in the op log.

`compiled/op_table.py` has listed them. The program's variables give the dynamic sizes, and say
which storages it shares with the rest of the step.
"""

from __future__ import annotations

import itertools
import json
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from layerclock._frameworks.torch import private_torch
from layerclock._frameworks.torch.costs import flops, kernels
from layerclock._frameworks.torch.costs.op_log import Op, Operand, operands_in
from layerclock._model.records import Payer

_inner_storages = itertools.count(-1, -1)  # no address is negative


class Variables:
    """Those of a running program, at one moment. It keeps no data alive."""

    def __init__(self, variables: Mapping[str, Any]) -> None:
        self.sizes = {name: value for name, value in variables.items() if type(value) is int}
        self.tensors: dict[str, Operand] = {}
        self._storages: dict[int, tuple[Any, int]] = {}
        for name, value in variables.items():
            if isinstance(value, torch.Tensor) and (key := private_torch.storage_id(value)):
                storage = value.untyped_storage()
                self.tensors[name] = Operand("dense", value.shape, "", key, storage.nbytes())
                self._storages[key] = StorageWeakRef(storage), storage.nbytes()

    def live_storages(self) -> dict[int, int]:
        return {key: size for key, (weak, size) in self._storages.items() if not weak.expired()}


@dataclass
class ProgramRun:
    table: str
    is_backward: bool
    payers: Sequence[Payer]  # by group. Without them, all is the caller's work.
    before: Variables
    after: Variables

    def overwritten(self) -> set[int]:
        """A backward program may put a result where a saved tensor was."""
        given = {each.storage: name for name, each in self.before.tensors.items()}
        ends = self.after.tensors.items()
        return {
            x.storage for name, x in ends if self.is_backward and given.get(x.storage, name) != name
        }

    def ops(self, number: int) -> Iterator[tuple[Op, Sequence[int], bool]]:
        """Each with its groups, and with whether all its sizes are known."""
        table = json.loads(self.table)
        reader = _Reader(self.before.sizes | self.after.sizes)
        for name, listed in table["inputs"].items():
            reader.learn(listed, self.before.tensors.get(name), self.before.sizes.get(name))
        given = {each.storage for each in self.before.tensors.values()}
        for name, listed in table["outputs"].items():
            if (real := self.after.tensors.get(name)) and real.storage not in given:
                reader.storages.setdefault(listed["storage"], real)
        for name, overload, groups, arguments, results in table["ops"]:
            reader.knows_sizes = True
            op = Op(number, name, overload, "", "")
            op.arguments, op.results = reader.read(arguments), operands_in(reader.read(results))
            yield op, groups, reader.knows_sizes


def fused(ops: Sequence[tuple[Op, Payer]]) -> Iterator[tuple[Op, Payer]]:
    """A layer's ops between two products become one, much as they become one kernel.

    The graph has a dozen ops for a normalisation, which would seem to be bound by their launches.
    """
    all_reads = Counter(each.storage for op, _ in ops for each in kernels.accesses(op)[0])
    for (payer, is_product), group in itertools.groupby(
        ops, lambda x: (x[1], flops.may_have_any(x[0]))
    ):
        if is_product:
            yield from group
            continue
        yield _joined([op for op, _ in group], all_reads), payer


def _joined(parts: Sequence[Op], all_reads: Counter[int]) -> Op:
    """`all_reads` says how often the whole program reads each storage."""
    inputs: dict[int, Operand] = {}
    results: dict[int, Operand] = {}
    own_reads: Counter[int] = Counter()
    for reads, writes in map(kernels.accesses, parts):
        own_reads.update(each.storage for each in reads)
        for each in (x for x in reads if x.storage not in results):
            size = max(each.bytes, inputs.get(each.storage, each).bytes)
            inputs[each.storage] = each._replace(bytes=size)
        results.update((each.storage, each) for each in writes)
    temporaries = {key for key in results if key < 0 < own_reads[key] == all_reads[key]}
    op = Op(parts[0].number, flops.FUSED, "", "", "")
    op.arguments = list(inputs.values())
    op.results = [each for key, each in results.items() if key not in temporaries]
    return op


@dataclass
class _Reader:
    sizes: dict[str, int]  # by symbol
    storages: dict[int, Operand] = field(default_factory=dict)  # by their number in the table
    knows_sizes: bool = True

    def learn(self, listed: Any, tensor: Operand | None, size: int | None) -> None:
        """From one of the program's inputs."""
        pairs = [(listed, size)]
        if tensor and isinstance(listed, dict):
            self.storages[listed["storage"]] = tensor
            pairs = list(zip(listed["shape"], tensor.shape, strict=False))
        self.sizes |= {x: n for x, n in pairs if isinstance(x, str) and n is not None}

    def read(self, listed: Any) -> Any:
        if isinstance(listed, list):
            return list(map(self.read, listed))
        if isinstance(listed, str):
            return self._size(listed)
        if not isinstance(listed, dict):
            return listed
        shape, dtype = self.read(listed["shape"]), listed["dtype"]
        held = (min(n, 1) if axis in listed["expanded"] else n for axis, n in enumerate(shape))
        size = math.prod(held) * getattr(torch, dtype).itemsize
        inner = Operand(storage=next(_inner_storages), storage_bytes=size)
        base = self.storages.setdefault(listed["storage"], inner)
        return base._replace(shape=shape, dtype=dtype, bytes=min(size, base.storage_bytes))

    def _size(self, formula: str) -> int:
        try:
            return int(eval(_compiled(formula), {"math": math, "torch": torch}, self.sizes))
        except NameError:  # it depends on the data, and the program has not kept it
            self.knows_sizes = False
            return 1


@cache
def _compiled(formula: str) -> Any:
    return compile(formula, "<size>", "eval")
