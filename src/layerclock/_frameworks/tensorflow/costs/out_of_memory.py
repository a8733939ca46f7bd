"""Find who was running when memory ran out, for the note on the user's error."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from layerclock._frameworks.out_of_memory import add_note, is_out_of_memory
from layerclock._frameworks.tensorflow.hooks.trackers import EagerTracker
from layerclock._frameworks.tensorflow.markers.dataflow import Dataflow
from layerclock._frameworks.tensorflow.markers.library import FunctionLibrary, callees
from layerclock._frameworks.tensorflow.session import locate, sessions
from layerclock._model.records import Payer
from layerclock._runtime.scopes import Stack
from layerclock._runtime.session import Session

_NODE = re.compile(r"\{\{node ([^}]+)\}\}")


def note_eager(error: BaseException, tracker: EagerTracker) -> None:
    """Call it before leaving the scope. The innermost scope to do so is named."""
    with suppress(Exception):
        if is_out_of_memory(error) and not _takes_over_note(error):
            for session, payer in _payers(tracker.group.stack).items():
                _note(error, tracker, session, payer)


def note_traced(error: BaseException, tracker: EagerTracker, function: Any) -> None:
    """A graph's error names the op. XLA's does not, as it gets its memory all at once."""
    with suppress(Exception):
        if not (is_out_of_memory(error) and any(x.selection.costs for x in sessions.values())):
            return
        library, context = FunctionLibrary(function), tracker.group.stack
        ops = list(_ops(library, function.name.decode(), context, False))
        failed = _NODE.findall(getattr(error, "message", ""))[:1]
        # The runtime puts the names of calls and loops before those of their ops.
        named = [op for op in ops for name in failed if f"/{name}".endswith(f"/{op[0]}")]
        _, stack, is_compiled = max(named, key=lambda op: len(op[0]), default=("", None, False))
        if stack is not None and not is_compiled:
            for session, payer in _payers(stack).items():
                _note(error, tracker, session, payer)
        elif library.holds_compiled():
            for session in {each for stack in {op[1] for op in ops} for each in _payers(stack)}:
                _note(error, tracker, session, None)


def _ops(
    library: FunctionLibrary, name: str, context: Stack, xla: bool
) -> Iterator[tuple[str, Stack, bool]]:
    """Each op's name in its own function, its scopes, and whether XLA runs it."""
    flow = Dataflow(library, name, context, xla)
    for node in flow.nodes:
        is_launch = node.op.endswith("PartitionedCall") and library.is_compiled(node.proto)
        yield node.proto.name.rpartition("/inlined/")[2], node.stack, flow.xla or is_launch
        for callee in callees(node.proto).values():
            yield from _ops(library, callee.name, node.stack, flow.xla)


def _payers(stack: Stack) -> dict[Session, Payer]:
    """Also in a step that `every` leaves out."""
    positions = locate(tuple(replace(scope, untimed=()) for scope in stack))
    ranked = sorted(positions.values(), key=lambda at: len(at.attribution.payer.layers))
    return {at.replica.session: at.attribution.payer for at in ranked}


def _note(
    error: BaseException, tracker: EagerTracker, session: Session, running: Payer | None
) -> None:
    count = tracker.counts.get(session)
    add_note(error, session, running, count.held() if count else None)


def _takes_over_note(error: BaseException) -> bool:
    """In each layer that it passes, Keras replaces an error with one that lists the arguments."""
    notes = getattr(error.__context__, "__notes__", ()) if error.__suppress_context__ else ()
    own = [each for each in notes if str(each).startswith("layerclock: ")]
    if own and not hasattr(error, "__notes__"):
        error.__notes__ = own
    return bool(own)
