"""Run a jitted function that holds an instrumented model as a marked copy of itself."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack
from typing import Any, TypeAlias

from layerclock._errors import gist, log
from layerclock._frameworks import out_of_memory
from layerclock._frameworks.jax import jaxprs, private_jax, queue
from layerclock._frameworks.jax.compiling import NotCompiled
from layerclock._frameworks.jax.contexts import Context
from layerclock._frameworks.jax.marked_copy import HidesLayers, MarkedCopy
from layerclock._frameworks.jax.session import JaxSession, sessions
from layerclock._frameworks.jax.tracker import JaxTracker, thread
from layerclock._frameworks.patching import Function
from layerclock._model.records import Mode
from layerclock._runtime import sampling
from layerclock._runtime.registry import guarded
from layerclock._runtime.scopes import Kind, Scope

# It takes the parameters that differ from the user's, and whether it has run with them before.
Run: TypeAlias = Callable[[dict[str, Any], bool], Any]

_SMALL = 2**16  # elements
_programs: weakref.WeakKeyDictionary[Any, Program | None] = weakref.WeakKeyDictionary()


def install(undo: ExitStack) -> None:
    private_jax.hook_jitted_calls(undo, call)
    undo.callback(_programs.clear)


def note_late_errors(undo: ExitStack) -> None:
    """Dispatch is asynchronous, so a step may run out of memory after its call has returned."""

    def wait(original: Function, /, *args: Any) -> Any:
        try:
            return original(*args)
        except Exception as error:
            for session in (each for each in list(sessions.values()) if each.counts.all()):
                out_of_memory.add_note(error, session, running=None)
            raise

    private_jax.hook_waits(undo, wait)


def call(parameters: dict[str, Any], run: Run) -> Any:
    """Return the flat results, or None if the function does not concern layerclock."""
    is_transformed = not private_jax.is_untransformed()
    if is_transformed and private_jax.is_tracing():
        return None
    if (program := _program_of(parameters["jaxpr"])) is None:
        return None
    if program.has_layers and not program.holders():  # another model keeps JAX's fast path
        return None
    if not is_transformed:
        return program.call(parameters, run)
    for session in program.holders():
        session.ran_without_jit = session.was_transformed_without_jit = True
    return None


@guarded
def _program_of(jaxpr: Any) -> Program | None:
    """One without layers may still be the optimizer or a region of a step."""
    if jaxpr not in _programs:
        matters = jaxprs.labels_in(jaxpr) or any(map(jaxprs.phase_of, jaxprs.equations_in(jaxpr)))
        _programs[jaxpr] = Program(private_jax.without_dead_code(jaxpr)) if matters else None
    return _programs[jaxpr]


class Program:
    """It has a copy for each set of timed models, and each stack of scopes that it is called in."""

    def __init__(self, jaxpr: Any) -> None:
        self._jaxpr = jaxpr
        scopes = {scope: None for stack in Context().stacks_in(jaxpr) for scope in stack}
        self._layers = [each for each in scopes if each.kind is Kind.LAYER]
        self.has_layers = any(each.scope.kind is Kind.LAYER for each in jaxprs.labels_in(jaxpr))
        self._mode: Mode = "train" if any(each.backward for each in self._layers) else "predict"
        self._copies: dict[Hashable, MarkedCopy | None] = {}  # None if it cannot be marked
        self._holders: tuple[int, list[JaxSession]] = (-1, [])
        self._has_run_untouched = False
        sizes = [getattr(each.aval, "size", _SMALL) for each in private_jax.opened(jaxpr).outvars]
        phases = () if self.has_layers else map(jaxprs.phase_of, jaxprs.equations_in(jaxpr))
        for session in list(sessions.values()) if "optimizer" in phases else ():
            session.may_update_apart = True
        self._small_result = sizes.index(min(sizes)) if sizes and min(sizes) < _SMALL else None

    def holders(self) -> list[JaxSession]:
        """The sessions of which it calls some layer."""
        if self._holders[0] != sessions.changes:
            layers = (each.subject() for each in self._layers if each.subject)
            found = {x: None for each in layers if each is not None for x in sessions.holding(each)}
            self._holders = sessions.changes, list(found)
            self._copies = {k: x for k, x in self._copies.items() if x and x.is_current}
        return [each for each in self._holders[1] if not each.stopped]

    def call(self, parameters: dict[str, Any], run: Run) -> Any:
        tracker, holders = thread.tracker, self.holders()
        if tracker.eager_calls:
            return self._run_untouched(run)
        tracker.last_model = holders[0].model if holders else tracker.last_model
        choice, sample, failed = Scope(Kind.STEP_BLOCK), None, True
        try:
            if any(sampling.is_undecided(each, tracker) for each in holders):
                with queue.Batch():
                    sample = sampling.Sample(tracker, choice, holders, id(self), self._mode, 1)
            in_step = (at.replica.session for at in tracker.positions.values() if at.in_step)
            left_out = (*choice.untimed, *tracker.untimed)
            timed = [x for x in dict.fromkeys((*holders, *in_step)) if x not in left_out]
            results = (
                self._run(parameters, run, tracker, timed) if timed else self._run_untouched(run)
            )
            failed = False
        except Exception as error:
            for session in holders:
                out_of_memory.add_note(error, session, running=None)
            raise
        finally:
            if sample:
                with queue.Batch():
                    sample.end(failed)
        if self._small_result is not None:
            for session in holders:
                session.latest_results[threading.get_ident()] = results[self._small_result]
        tracker.collect_if_between_steps()
        return results

    def _run(
        self, parameters: dict[str, Any], run: Run, tracker: JaxTracker, timed: Sequence[Any]
    ) -> Any:
        stack = tracker.stack
        key = (*timed, *((x.kind, x.name, x.mode, x.phase, x.subject) for x in stack))
        if key not in self._copies:
            wishes = {each.selection.fused for each in timed}
            fused = False if False in wishes else None if None in wishes else True
            self._copies[key] = _make_copy(self._jaxpr, parameters, timed, stack, fused)
        while copy := self._copies.get(key):
            try:
                return copy.run(run, tracker)
            except NotCompiled as error:
                cause = error.__cause__
            except Exception as error:
                if copy.has_compiled:  # the step itself has failed, and may have used its operands
                    raise
                cause = error
            if not (isinstance(cause, HidesLayers) or copy.fused is False):
                break
            # Its layers are kept apart if fusion hides one, and fused if that cannot be compiled.
            fused = copy.fused is False
            self._copies[key] = _make_copy(self._jaxpr, parameters, timed, stack, fused)
        results = self._run_untouched(run)  # which raises, if the fault is not layerclock's
        if copy:
            self._copies[key] = None
            _explain(timed, parameters["name"], cause)
        return results

    def _run_untouched(self, run: Run) -> Any:
        results = run({}, self._has_run_untouched)
        self._has_run_untouched = True
        return results


_make_copy = guarded(MarkedCopy)


def _explain(timed: Sequence[JaxSession], name: str, error: Any) -> None:
    log.debug("layerclock: a program could not be marked", exc_info=error)
    for session in timed:
        session.complain(f"The compiled function {name!r} runs untimed: {gist(error)}.")
