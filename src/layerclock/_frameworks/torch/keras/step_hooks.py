"""Follow Keras's trainer: its loops, its fetching of batches, and the steps that it runs."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from layerclock._frameworks.keras import lifecycle_hooks, step_functions
from layerclock._frameworks.keras.session import Sessions
from layerclock._frameworks.patching import Function
from layerclock._frameworks.torch import private_torch, tensors
from layerclock._frameworks.torch.keras.session import TorchKerasSession
from layerclock._frameworks.torch.session import sessions
from layerclock._frameworks.torch.tracker import thread
from layerclock._model.records import Mode, Signal
from layerclock._runtime.open_scope import OpenScope
from layerclock._runtime.scopes import Kind, Scope

if TYPE_CHECKING:
    from layerclock._frameworks.torch.keras.private_keras import OnTorch


def install(undo: ExitStack, library: OnTorch) -> None:
    keras_sessions = cast(Sessions, sessions)  # a Keras model has no other kind
    step_functions.install(undo, library, keras_sessions, _run)
    lifecycle_hooks.install(undo, library, keras_sessions)
    library.hook_fetches(undo, _fetch)


def _fetch(original: Function, iterator: Any) -> Any:
    """It comes before the batch's callbacks, so it is recorded apart and joins the step later."""
    tracker = thread.tracker
    looping = [
        each
        for each in list(sessions.values())
        if isinstance(each, TorchKerasSession) and each.activities.loop
        if not (each.in_callbacks or each.paused)
    ]
    if len(looping) != 1 or tracker.positions or tracker.untimed:
        return original(iterator)
    scope = Scope(Kind.PHASE, mode=looping[0].activities.loop, phase="data", in_own_loop=True)
    with tracker.begin(scope, looping):
        return original(iterator)


def _run(model: weakref.ref[Any], mode: Mode, original: Function, batches: Any) -> Any:
    session = sessions.get(id(model()))
    if not isinstance(session, TorchKerasSession) or type(batches) is not list or not batches:
        return original(batches)
    thread.tracker.skipping.discard(session)  # a `Callback`'s window may have just begun
    run = Scope(Kind.RUN, model, mode, in_fit=session.is_in_fit(mode))
    steps = _Steps(session, mode in session.compiled_modes, batches)
    call = partial(_call_compiled, session, original) if steps.is_compiled else original
    with thread.tracker.begin(run, [session], None, tensors.batch_in(batches[0]), len(batches)):
        if len(batches) > 1:
            return call(steps)
        steps.begin(batches[0])
        return call(batches)


class _Steps(list[Any]):
    """The batches of a run. As the step function takes each, a step begins.

    The end of the run closes the last.
    """

    def __init__(self, session: TorchKerasSession, is_compiled: bool, batches: list[Any]) -> None:
        super().__init__(batches)
        self._session, self.is_compiled = session, is_compiled

    def __iter__(self) -> Iterator[Any]:
        step = None
        for batch in super().__iter__():
            if step:
                step.close()
            step = self.begin(batch)
            yield batch

    def begin(self, batch: Any) -> OpenScope | None:
        tracker, session = thread.tracker, self._session
        if session.replicas[0] not in tracker.positions:
            return None
        session.note_timed_whole(self.is_compiled)
        shape = tensors.shape_of(tensors.batch_in(batch))
        step = OpenScope(tracker, Scope(Kind.STEP, session.model, input_shape=shape)).open()
        if self.is_compiled:
            OpenScope(tracker, Scope(Kind.OPAQUE, session.model)).open()
            tracker.note_compiled()
        return step


def _call_compiled(session: TorchKerasSession, original: Function, batches: Any) -> Any:
    """Keras has both passes and the update traced into one graph, whose labels would mix them."""
    outer, graphs = thread.compiles_untouched, private_torch.graphs_compiled()
    try:
        thread.compiles_untouched = True
        return original(batches)
    finally:
        thread.compiles_untouched = outer
        if private_torch.graphs_compiled() > graphs:
            session.journal.signal(Signal.WARM_UP)
