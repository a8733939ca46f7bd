"""Follow Keras's losses, metrics and optimizers, in `fit` and in a loop of the user's own."""

from __future__ import annotations

from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

from layerclock._frameworks.keras.session import KerasSession
from layerclock._frameworks.patching import Function
from layerclock._frameworks.torch import layer_updates, optimizers, phases
from layerclock._frameworks.torch.session import sessions
from layerclock._frameworks.torch.tracker import thread
from layerclock._model.records import Phase

if TYPE_CHECKING:
    from layerclock._frameworks.torch.keras.private_keras import OnTorch


def install(undo: ExitStack, library: OnTorch) -> None:
    for phase, definitions in library.phase_methods().items():
        for owner, name in definitions:
            if phase != "optimizer":
                library.patch(undo, owner, name, partial(_in_phase, phase))
            elif name == "apply":  # `apply_gradients` calls it
                library.patch(undo, owner, name, partial(_update, library))
    library.hook_update_loop(undo, _update_each)


def _in_phase(phase: Phase, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    if (scope := phases.scope_for(phase)) is None:
        return original(*args, **kwargs)
    with scope:
        return original(*args, **kwargs)


def _update_each(
    original: Function, optimizer: Any, /, grads: Any, trainable_variables: Any, learning_rate: Any
) -> Any:
    """The arguments have Keras's names, as a subclass may pass them by those."""
    with layer_updates.Markers([each.value for each in trainable_variables]) as markers:
        return original(optimizer, grads, markers.around(trainable_variables), learning_rate)


def _update(
    library: OnTorch, original: Function, optimizer: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """Outside any step, it completes one of the user's own loop."""
    tracker = thread.tracker
    for session in list(sessions.values()):
        if isinstance(session, KerasSession) and session.selection.costs:
            session.optimizers[id(optimizer)] = optimizer
    if tracker.untimed or any(at.in_step for at in tracker.positions.values()):
        return _in_phase("optimizer", original, optimizer, *args, **kwargs)
    given = args[1] if len(args) > 1 else kwargs.get("trainable_variables")
    weights = partial(library.weights_updated_by, optimizer, given)
    return optimizers.run_as_step(optimizer, partial(original, optimizer, **kwargs), args, weights)
