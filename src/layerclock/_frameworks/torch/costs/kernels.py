"""Pick the logged ops that run a kernel, and say which bytes each reads and writes."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator
from functools import cache

from layerclock._frameworks.torch import private_torch
from layerclock._frameworks.torch.costs import flops
from layerclock._frameworks.torch.costs.op_log import Op, Operand, operands_in

# These have kernels of their own, which do all their products through other ops.
_MADE_OF_OPS = re.compile(
    r"aten::(_native_multi_head_attention|_transformer_encoder_layer_fwd|_trilinear|linear"
    r"|_euclidean_dist|conv_tbc|affine_grid_generator)"
)
_ALLOCATES = re.compile(r"aten::(new_)?empty(_like|_strided|_permuted)?")
_IGNORES_FIRST = re.compile(
    r"aten::(\w+_like|new_\w+|copy_|fill_|zero_|(bernoulli|normal|uniform|random|exponential)_)"
)
_GATHERS = re.compile(r"aten::(embedding|(_unsafe_)?index|index_select|gather|take)")
_SCATTERS = re.compile(r"aten::(_?index_(put|add|copy|fill)(_impl)?|scatter(_add|_reduce)?|put)_")


def kernels_in(ops: Iterable[Op]) -> Iterator[Op]:
    """So not `linear` but its `addmm`, and not what that calls in turn. Views are among them."""
    for op in ops:
        if _is_composite(op.name, op.overload):
            yield from kernels_in(op.parts)
            continue
        kinds = {each.kind for each in operands_in(op.arguments)}
        if "fake" in kinds or not op.has_returned:
            continue
        if "wrapper" in kinds or _calls_itself(op):
            parts = list(kernels_in(op.parts))
            yield from parts
            if flops.may_have_any(op) and not any(map(flops.may_have_any, parts)):
                yield op  # its product is hidden
        else:
            yield op


@cache
def _is_composite(name: str, overload: str) -> bool:
    return bool(_MADE_OF_OPS.fullmatch(name)) or private_torch.facts_of(name, overload).is_composite


def _calls_itself(op: Op) -> bool:
    """As autocast does, once it has cast the arguments."""
    return any(
        (part.name, part.overload) == (op.name, op.overload) and part.results == op.results
        for part in op.parts
    )


def only_allocates(op: Op) -> bool:
    return bool(_ALLOCATES.fullmatch(op.name))


def accesses(op: Op) -> tuple[list[Operand], list[Operand]]:
    """What it reads and what it writes. A view, an allocation or a query does neither."""
    if op.name == flops.FUSED:
        return op.arguments, op.results
    facts = private_torch.facts_of(op.name, op.overload)
    if facts.changes_view or only_allocates(op):
        return [], []
    arguments = [_dense(operands_in(each)) for each in op.arguments]
    given = {each.storage for argument in arguments for each in argument}
    changed = [x for i, argument in enumerate(arguments) if i in facts.changed for x in argument]
    writes = changed + [each for each in _dense(op.results) if each.storage not in given]
    unread = facts.outs | ({0} if _IGNORES_FIRST.fullmatch(op.name) else set())
    reads = [x for i, argument in enumerate(arguments) if i not in unread for x in argument]
    if not (writes and arguments and arguments[0]):
        return reads if writes else [], writes
    if _GATHERS.fullmatch(op.name):
        reads[0] = _at_most(reads[0], writes[0].bytes)
    elif op.name.startswith("aten::_embedding_bag") and "backward" not in op.name and reads[1:]:
        table, indices = reads[:2]
        reads[0] = _at_most(table, table.bytes // table.shape[0] * math.prod(indices.shape))
    elif _SCATTERS.fullmatch(op.name) and reads[1:]:
        reads[0] = writes[0] = _at_most(reads[0], max(each.bytes for each in reads[1:]))
    return reads, writes


def _dense(operands: list[Operand]) -> list[Operand]:
    return [each for each in operands if each.bytes]


def _at_most(operand: Operand, size: int) -> Operand:
    return operand._replace(bytes=min(operand.bytes, size))
