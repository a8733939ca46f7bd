"""Work out what a marker must record when the program moves from some positions to others."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from layerclock._model.records import Signal, run_tag
from layerclock._runtime.positions import Position, Positions
from layerclock._runtime.scopes import Kind, Scope
from layerclock._runtime.session import Replica

Stamps: TypeAlias = dict[Replica, Sequence[int]]  # (channel, code, tag) triples, flattened


def stamps_for_move(
    old: Positions, new: Positions, entered: Scope | None = None, failed: bool = False
) -> Stamps:
    """`entered` is a scope that starts with this move. If `failed`, an exception causes it."""
    stamps: Stamps = {}
    for replica in old | new:
        before, after = old.get(replica), new.get(replica)
        in_same_step = (
            before and after and before.owner is after.owner and before.step is after.step
        )
        own = [] if in_same_step else signals_for_move(before, after, entered, failed)
        if after is not None and after.owner is not None:
            stamp = after.attribution.stamp
            if entered is not None and entered is after.innermost:
                stamp = after.attribution.stamp_on_entry(
                    entered is not after.step, entered.input_shape
                )
            if own or before is None or stamp != before.attribution.stamp:
                own += stamp
        if own:
            stamps[replica] = own
    return stamps


def signals_for_move(
    old: Position | None, new: Position | None, entered: Scope | None = None, failed: bool = False
) -> list[int]:
    """The stamps that say where steps start and end."""
    left, joined = old.owner if old else None, new.owner if new else None
    same_owner = left is not None and joined is not None and left.serial == joined.serial
    signals: list[int] = []
    if old and left:
        channel = old.replica.journal.channel
        left_step = old.step is not None and (new is None or new.step is not old.step)
        if (failed or old.replica.session.stopped) and (left_step or not same_owner):
            return [channel, Signal.ABORT, 0]
        if left_step:
            signals += channel, Signal.STEP_END, run_tag(left.mode)
        if not same_owner:
            is_run = left.kind in (Kind.RUN, Kind.STEP_BLOCK)
            tag = run_tag(left.mode, left.in_fit)  # again, in case its first record is overwritten
            signals += (channel, Signal.RUN_END, tag) if is_run else (channel, Signal.PAUSE, 0)
    if new and joined and not same_owner:
        channel, part = new.replica.journal.channel, new.attribution.caller
        signal, tag = _joining(joined, is_new=entered is joined)
        if signal == Signal.CALL_BEGIN and part and part.parent:
            # A graph that calls one layer in two places has run neither call twice.
            signals += (
                channel,
                Signal.PART,
                2 * tag % 2**31 + 1 if joined.traced else 2 * part.number,
            )
        signals += channel, signal, tag
    return signals


def _joining(owner: Scope, is_new: bool) -> tuple[int, int]:
    if owner.kind is Kind.REGION or owner.recomputed:
        return Signal.REGION, int(owner.backward or owner.recomputed)
    if owner.in_own_loop and owner.mode:
        return Signal.FETCH, run_tag(owner.mode)
    if owner.in_own_loop:
        return Signal.PHASE, int(owner.phase == "data")
    if owner.kind is Kind.LAYER:
        return Signal.CALL_BEGIN if is_new else Signal.CALL_RESUME, owner.serial % 2**31
    return Signal.RUN_BEGIN, run_tag(owner.mode, owner.in_fit)
