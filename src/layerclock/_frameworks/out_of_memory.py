"""Add a note to the user's own out-of-memory error: who was running, and who holds the most."""

from __future__ import annotations

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from layerclock._model.records import Payer
from layerclock._model.work import Memory
from layerclock._runtime.session import Session

_TYPES = {"MemoryError", "OutOfMemoryError", "ResourceExhaustedError"}
_MESSAGES = re.compile(
    r"out of memory|can't allocate memory|not enough memory|RESOURCE_EXHAUSTED|bad_alloc", re.I
)
_START = "layerclock: "


def is_out_of_memory(error: BaseException) -> bool:
    if _TYPES.intersection(kind.__name__ for kind in type(error).__mro__):
        return True
    return isinstance(error, RuntimeError | ValueError) and bool(_MESSAGES.search(str(error)))


def add_note(
    error: BaseException,
    session: Session,
    running: Payer | None,
    saved: Mapping[int | None, int] | None = None,
) -> None:
    """It does nothing for another error or without `costs=True`, and never raises.

    `running` is None for a compiled step, which gets its memory before any layer runs. `saved` is
    what the rows keep in the step under way, and by default in the last that was counted.
    """
    with suppress(Exception):
        notes = getattr(error, "__notes__", [])
        is_noted = any(str(each).startswith(_START) for each in notes)
        if session.selection.costs and is_out_of_memory(error) and not is_noted:
            from layerclock._export.tables.memory_prose import out_of_memory  # it loads rich

            if saved is None:
                saved = next((x.saved for x in reversed(session.counts.all()) if x.saved), {})
            paths, weights = session.tree.timed_paths(), session.memory()
            held = {
                paths.get(row, "") if row is not None else "": replace(
                    weights.get(row, Memory()), saved=saved.get(row, 0)
                )
                for row in {*weights, *saved}
            }
            # As `add_note` does, which Python 3.10 lacks.
            error.__notes__ = [*notes, _START + out_of_memory(running, paths, held)]
