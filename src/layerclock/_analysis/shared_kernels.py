"""Divide the time of a kernel that several layers share, and say which figures rest on that."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from layerclock._analysis.intervals import Records
from layerclock._model.records import SPLIT_SCALE, Payer


def back_dated(records: Records) -> Records:
    """Move each of one thread's records with a `split_tag` to where its share of a kernel began."""
    waiting = records["tag"] < 0
    if not waiting.any():
        return records
    records = records.copy()
    tags, streams = records["tag"], records["stream"]
    waiting[0] = False  # the marker before the kernel was lost, and so the step is left out
    (indices,) = np.nonzero(waiting)
    while len(indices):
        is_blocked = waiting[indices - 1]
        ready, indices = indices[~is_blocked], indices[is_blocked]
        fractions = (-tags[ready] - 1) / SPLIT_SCALE
        for clock, usable in (
            ("time", True),
            ("device_time", streams[ready] == streams[ready - 1]),
        ):
            lengths = records[clock][ready] - records[clock][ready - 1]
            records[clock][ready] -= (lengths * (1 - fractions) * usable).astype(np.int64)
        waiting[ready] = False
    np.maximum(tags, 0, out=tags)
    return records


def neighbours(payers: Iterable[Payer]) -> dict[int, set[int]]:
    """For each layer, the layers outside it that share a kernel with it."""
    found: dict[int, set[int]] = {}
    shared = (each for each in payers if each.fusion and any(each.fusion[:2]))
    for members in {frozenset(_members(payer)) for payer in shared}:
        for layer in {layer for layers in members for layer in layers}:
            found.setdefault(layer, set()).update(x[-1] for x in members if x and layer not in x)
    return found


def _members(payer: Payer) -> list[tuple[int, ...]]:
    assert payer.fusion
    others = (*payer.fusion.sharers, *(each for each, _ in payer.fusion.passengers))
    return [each.layers for each in (payer, *others) if each]
