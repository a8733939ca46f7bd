"""Follow Keras into its steps, phases and layers."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from layerclock._frameworks.jax import labels, private_jax, queue
from layerclock._frameworks.jax.labels import Entered
from layerclock._frameworks.jax.session import JaxSession, sessions
from layerclock._frameworks.jax.tracker import thread
from layerclock._frameworks.keras import lifecycle_hooks, step_functions
from layerclock._frameworks.keras.library import KerasLibrary
from layerclock._frameworks.patching import Function, defining_class, patch, patch_all
from layerclock._model.records import MODES, Mode, Phase
from layerclock._runtime.open_scope import OpenScope
from layerclock._runtime.scopes import Kind, Scope


def install(undo: ExitStack, library: Any) -> None:
    library.hook_layer_calls(undo, functools.partial(_call_layer, library))
    step_functions.install(undo, library, sessions, _run)
    lifecycle_hooks.install(undo, library, sessions)
    library.hook_reading_logs(undo, lifecycle_hooks.read_logs)
    for phase, definitions in library.phase_methods().items():
        patch_all(undo, definitions, functools.partial(_in_phase, phase))


def hook_steps_of(model: Any) -> None:
    """A subclass may have a `train_step` of its own."""
    for name in (f"{mode}_step" for mode in MODES):
        if owner := defining_class(type(model), name):
            sessions.install(patch, owner, name, _step)


def _run(
    model: weakref.ref[Any], mode: Mode, original: Function, /, state: Any, batches: Any
) -> Any:
    if (session := sessions.get(id(model()))) is None or private_jax.is_tracing():
        return original(state, batches)
    tracker, scope = thread.tracker, Scope(Kind.RUN, model, mode, session.is_in_fit(mode))
    run = OpenScope(tracker, scope, [session], trainer_steps=session.steps_per_execution)
    try:
        with queue.Batch():
            run.open()
        is_timed = isinstance(batches, Iterator) and not tracker.leaves_out(session)
        result = original(state, _TimedBatches(batches) if is_timed else batches)
    except BaseException:
        run.close(failed=True)
        raise
    with queue.Batch():
        run.close()
    return result


class _TimedBatches(Iterator[Any]):
    def __init__(self, batches: Iterator[Any]) -> None:
        self._batches = batches

    def __next__(self) -> Any:
        with OpenScope(thread.tracker, Scope(Kind.PHASE, phase="data")):
            return next(self._batches)


def _step(original: Function, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    is_nested = any(each.scope.kind is Kind.STEP for each in thread.labels)
    if id(model) not in sessions or is_nested or not private_jax.is_tracing():
        return original(model, *args, **kwargs)
    scope = Scope(Kind.STEP, weakref.ref(model), input_shape=labels.first_shape(args[1:]))
    with labels.inside(Entered(scope)):
        return original(model, *args, **kwargs)


def _in_phase(phase: Phase, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    if not private_jax.is_tracing():
        return original(*args, **kwargs)
    with labels.inside(Entered(Scope(Kind.PHASE, phase=phase))):
        return original(*args, **kwargs)


def _call_layer(
    library: KerasLibrary, original: Function, layer: Any, /, *args: Any, **kwargs: Any
) -> Any:
    call = functools.partial(original, layer, *args, **kwargs)
    if library.is_symbolic(args, kwargs):
        return call()
    if private_jax.is_tracing():
        return labels.traced_call([labels.for_layer(layer)], call, (args, kwargs))
    holders: list[JaxSession] = [sessions[id(layer)]] if id(layer) in sessions else []
    return labels.eager_call(holders, call)
