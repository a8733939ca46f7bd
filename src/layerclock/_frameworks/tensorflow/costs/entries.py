"""Enter one op, eager or traced, in a ledger."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from layerclock._analysis.ledger import Access, Ledger, Tensor
from layerclock._frameworks.tensorflow import private_tf
from layerclock._frameworks.tensorflow.costs.formulas import (
    FILLS,
    GATHERS,
    SHAPE_QUERIES,
    Attrs,
    flops_of,
    has_formula,
)
from layerclock._frameworks.tensorflow.costs.operands import Operand
from layerclock._model.records import Payer

# The others are no part of the forward and the backward pass.
COUNTED_PHASES = ("forward", "loss", "backward", "other")
UNREADABLE = "a function that cannot be read"
_UNKNOWN_SIZE = "a product whose size depends on the data"


class OpLedger(Ledger):
    def __init__(self) -> None:
        super().__init__()
        self._gathered: Counter[Tensor] = Counter()  # bytes, by weight
        self._read_whole: set[Tensor] = set()

    def enter(
        self,
        payer: Payer,
        op: str,
        inputs: Sequence[Operand],
        outputs: Sequence[Operand],
        attrs: Attrs,
    ) -> int | None:
        """Return its FLOPs, or None if they are not known."""
        if (flops := flops_of(op, inputs, outputs, attrs)) is None:
            name = op if private_tf.is_op(op) else UNREADABLE
            self.cannot_count(payer, _UNKNOWN_SIZE if has_formula(op) else name)
        reads = [] if op in FILLS or op in SHAPE_QUERIES else _accesses(inputs)
        writes = _accesses(outputs)
        if op in GATHERS:
            reads = [(x, outputs[0].bytes) for x, _ in _accesses(inputs[:1])] + _accesses(
                inputs[1:]
            )
        elif op.startswith(("Assign", "ResourceScatter")) and inputs:
            reads = _accesses(inputs[1:])
            writes = [(x, inputs[-1].bytes) for x, _ in _accesses(inputs[:1])]
        for tensor, touched in reads:
            if tensor.is_weight and op in ("GatherV2", "ResourceGather"):
                self._gathered[tensor] += touched
            elif tensor.is_weight:
                self._read_whole.add(tensor)
        self.op(payer, reads, writes, flops or 0, outputs[0].dtype.name if flops else "")
        return flops

    def sparse_gradient(self, weight: Tensor) -> int | None:
        """The gradient of a table that is only looked up has just the rows that were."""
        return None if weight in self._read_whole else self._gathered.get(weight)


def _accesses(operands: Sequence[Operand]) -> list[Access]:
    """A variable's handle stands for its value."""
    values = (value for each in operands for value in each.items[:1] or [each])
    return [(each.memory, each.bytes) for each in values if each.bytes and not each.is_bookkeeping]
