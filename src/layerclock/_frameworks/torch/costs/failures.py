"""Say where a step was when memory ran out, and what it held."""

from __future__ import annotations

import traceback
from contextlib import suppress

import torch

from layerclock._frameworks import out_of_memory
from layerclock._frameworks.torch.costs.counter import Counter
from layerclock._model.records import Payer
from layerclock._runtime.session import Session


def explain(error: BaseException, session: Session, counter: Counter, payer: Payer) -> None:
    """`payer` was charged last. It leaves any other error as it is, and never raises."""
    saved = None
    with suppress(Exception):
        if not out_of_memory.is_out_of_memory(error):
            return
        if (row := _innermost_row(error, session)) is not None:
            payer = payer._replace(layers=(row,))
        has_graph = payer.backward or torch.is_grad_enabled() or counter.recording
        saved = counter.saved_now() if has_graph and payer.phase != "optimizer" else {}
    out_of_memory.add_note(error, session, payer, saved)


def _innermost_row(error: BaseException, session: Session) -> int | None:
    """The traceback also knows the calls that the cursor has left, and those of an untimed step."""
    row = None
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_code.co_varnames[:1] == ("self",):
            node = session.tree.node_of(frame.f_locals.get("self"))
            row = node.number if node and node.timed else row
    return row
