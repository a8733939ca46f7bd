"""The records that a move from one place to another must write."""

from __future__ import annotations

from typing import TypeAlias

from layerclock._frameworks.tensorflow.hooks.frames import Kind, Scope
from layerclock._frameworks.tensorflow.hooks.standing import Standing
from layerclock._frameworks.tensorflow.session import Positions, Track
from layerclock._model.records import Payer, Signal, run_tag

Stamps: TypeAlias = dict[Track, list[int]]  # (channel, site, tag) triples, flattened

_ROWS = (Kind.LAYER, Kind.REGION, Kind.STAGE)


def stamps_for_move(
    old: Positions, new: Positions, entered: Scope | None = None, failed: bool = False
) -> Stamps:
    """`entered` is a frame that starts with this move."""
    stamps: Stamps = {}
    for track in old | new:
        before, after = old.get(track), new.get(track)
        pairs = _signals(before, after, entered, failed)
        if after is not None:
            payer = _site(after, entered)
            if pairs or before is None or payer != before.payer:
                pairs.append((track.journal.number(payer), 0))
        if pairs:
            channel = track.journal.channel
            stamps[track] = [each for number, tag in pairs for each in (channel, int(number), tag)]
    return stamps


def _site(position: Standing, entered: Scope | None) -> Payer:
    if entered is None or entered is not position.innermost:
        return position.payer
    branch = position.branch
    is_row = entered.kind in _ROWS and branch is not None and branch.timed
    return position.payer._replace(
        starts_call=is_row and not position.backward and bool(position.layers),
        batch_shape=entered.input_shape,
    )


def _signals(
    old: Standing | None, new: Standing | None, entered: Scope | None, failed: bool
) -> list[tuple[int, int]]:
    left, joined = old.owner if old else None, new.owner if new else None
    same_owner = left is not None and joined is not None and left.serial == joined.serial
    signals: list[tuple[int, int]] = []
    if old and left:
        left_step = old.step is not None and (new is None or new.step is not old.step)
        if failed and (left_step or not same_owner):
            return [(Signal.ABORT, 0)]
        if left_step:
            signals.append((Signal.STEP_END, run_tag(left.mode)))
        if not same_owner:
            is_run = left.kind in (Kind.RUN, Kind.STEP_BLOCK)
            signals.append((Signal.RUN_END if is_run else Signal.PAUSE, 0))
    if joined and not same_owner:
        signals.append(_joining(joined, is_new=entered is joined))
    return signals


def _joining(owner: Scope, is_new: bool) -> tuple[int, int]:
    if owner.kind is Kind.REGION or owner.recomputed:
        return Signal.REGION, int(owner.backward or owner.recomputed)
    if owner.kind is Kind.LAYER:
        return Signal.CALL_BEGIN if is_new else Signal.CALL_RESUME, owner.serial % 2**31
    return Signal.RUN_BEGIN, run_tag(owner.mode, owner.in_fit)
