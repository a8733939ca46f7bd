"""Count the work and the saved arrays of a program from its jaxpr. Nothing is added to its runs."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import cache
from itertools import pairwise

from layerclock._analysis.ledger import Access, Count, Ledger, Tensor
from layerclock._frameworks.jax import dataflow
from layerclock._frameworks.jax.dataflow import Array, Dataflow, FlowOp
from layerclock._frameworks.xla.source import Source
from layerclock._model.records import Mode, Payer, Shape
from layerclock._runtime.attribution import Attribution
from layerclock._runtime.kernels import Group
from layerclock._runtime.session import Replica
from layerclock._runtime.stamps import stamps_for_move


def count(
    flow: Dataflow,
    source: Source,
    replica: Replica,
    attributions: Sequence[Attribution | None],
    weights: Collection[Array],
    devices: int,
    mode: Mode | None,
) -> Count:
    """That of one device, if the `devices` share all but the weights evenly."""
    ledger = Ledger()

    @cache
    def tensor_of(array: Array) -> Tensor:
        is_whole = array.is_local or array.original in weights
        return Tensor(array.bytes // (1 if is_whole else devices), array in weights)

    def accesses(op: FlowOp, arrays: Sequence[dataflow.Access]) -> list[Access]:
        return [
            (tensor_of(x), size // (1 if op.place.is_local or x.original in weights else devices))
            for x, size in arrays
        ]

    for op in flow.ops:
        place, at = op.place, attributions[op.place.op]
        if at is None or at.payer.phase in ("optimizer", "metrics"):
            continue
        # Where a loop or branch calls layers, their recorded calls say how often it ran.
        around = None if place.within is None else attributions[place.within]
        if op.flops is None:
            ledger.cannot_count(at.payer, op.primitive)
        elif op.flops and around and around.payer.layers == at.payer.layers:
            ledger.cannot_count(at.payer, f"{op.primitive} in a while_loop or cond")
        flops = (op.flops or 0) // (1 if place.is_local else devices)
        reads, writes = accesses(op, op.reads), accesses(op, op.writes)
        ledger.op(at.payer, reads, writes, flops, op.dtype, place.repeats)
    ledger.keep_what_backward_reads()
    return ledger.close("xla", mode, _enter_calls(ledger, flow, source, replica))


def _enter_calls(ledger: Ledger, flow: Dataflow, source: Source, replica: Replica) -> Shape | None:
    """Those that the markers will record. Return the shape of the batch."""
    shape, groups = None, [Group(source.bodies[0].outside), *source.groups]
    for (old, new), body in zip(pairwise(groups), source.body_of_group, strict=True):
        caller = source.bodies[body].caller
        codes = stamps_for_move(old.positions, new.positions, new.entered).get(replica, ())[1::3]
        payers: list[Payer] = [replica.journal.payers[code] for code in codes if code >= 0]
        for payer in payers:
            shape = shape or payer.batch_shape
            if payer.starts_call:
                ledger.call(payer.layers[-1], 1 if caller is None else flow.repeats_within[caller])
    return shape
