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
        if not library.scopes():  # all of it is its caller's work, and that scope adds the note
            return
        ops = list(_ops(library, function.name.decode(), context))
        # The runtime adds to a name, for the calls and loops around an op and for its rewrites.
        failed = "".join(_NODE.findall(getattr(error, "message", ""))[:1])
        named = [(name, stack) for name, stack in ops if name and name in failed]
        if named:
            for session, payer in _payers(max(named, key=lambda op: len(op[0]))[1]).items():
                _note(error, tracker, session, payer)
        else:
            for session in {each for stack in {op[1] for op in ops} for each in _payers(stack)}:
                _note(error, tracker, session, None)


def _ops(library: FunctionLibrary, name: str, context: Stack) -> Iterator[tuple[str, Stack]]:
    """Each op's scopes, after its name in its own function if that can tell who was running."""
    flow = Dataflow(library, name, context, xla=False)
    for node in flow.nodes:
        functions = [each.name for each in callees(node.proto).values()]
        has_layers = any(any(library.stacks(each)) for each in functions)
        is_telling = not (flow.xla or has_layers)
        yield node.proto.name.rpartition("/inlined/")[2] * is_telling, node.stack
        for each in functions if has_layers else ():
            yield from _ops(library, each, node.stack)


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
