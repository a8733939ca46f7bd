"""Decide whether a function's markers go in after XLA has fused it, or before, to keep it apart.

Only the compiled program shows whether fusion hides a layer. So a function first runs fused, in a
step that is warm-up in any case, and if need be is compiled again for the next.
"""

from __future__ import annotations

from layerclock._errors import gist, log
from layerclock._frameworks.tensorflow.markers.traced_functions import (
    MarkedFunction,
    TracedFunction,
)
from layerclock._frameworks.tensorflow.op import compiler_hook
from layerclock._locks import new_lock
from layerclock._runtime.kernels import MIXED_STEPS

_NOT_FUSED = "Despite fused=True, the layers of a compiled function are kept apart:"


def is_wanted(marked: MarkedFunction, traced: TracedFunction) -> bool:
    if traced.must_stay_apart or any(each.selection.fused is False for each in marked.sessions):
        return False
    if not traced.holds_compiled:
        return False
    if not compiler_hook.is_available():
        _explain(marked, "it takes TensorFlow 2.22 to put markers in after fusion.")
        return False
    # A second copy would restart seeded ops, so there must be no need to fall back.
    return _insists(marked) or not traced.has_seeded_ops


def review(marked: MarkedFunction, traced: TracedFunction) -> None:
    """Call it after a run in which something may have been compiled."""
    marked.reviewed, programs = compiler_hook.compilations, marked.programs
    for program in programs:
        error, program.error = program.error, None
        if error is not None:
            keep_apart(marked, traced, error)
            if not isinstance(error, Exception):  # Ctrl-C struck within XLA
                raise error
    found = [each for program in programs for each in program.findings]
    if not (found or traced.must_stay_apart):
        keep_apart(marked, traced, LookupError("its compiler did not show the scheduled program"))
    if not _insists(marked):
        traced.must_stay_apart |= any(each.hides_layers or each.mixes_steps for each in found)
    if traced.must_stay_apart:
        return
    for session in marked.sessions if any(each.mixes_steps for each in found) else ():
        session.complain(MIXED_STEPS)
    for program in programs:
        for group, caveat in (x for each in program.findings for x in each.caveats.items()):
            program.source.add_caveat(group, caveat)
    if marked.one_at_a_time is None and any(each.has_inner_markers for each in found):
        marked.one_at_a_time = new_lock()


def keep_apart(marked: MarkedFunction, traced: TracedFunction, error: BaseException) -> None:
    traced.must_stay_apart = True
    log.debug("layerclock: a fused program could not be marked", exc_info=error)
    _explain(marked, f"{gist(error)}.")


def _insists(marked: MarkedFunction) -> bool:
    return all(session.selection.fused for session in marked.sessions)


def _explain(marked: MarkedFunction, reason: str) -> None:
    for session in marked.sessions:
        if session.selection.fused:
            session.complain(f"{_NOT_FUSED} {reason}")
