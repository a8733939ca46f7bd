"""Follow the calls of Keras layers, and of the operations in a functional model.

Keras's `__call__` casts inputs and computes masks and regularizers around that of the module, so
the layer's scope begins here, and the hook on `Module.__call__` lets it pass.
"""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

from layerclock._frameworks.keras.library import KerasLibrary
from layerclock._frameworks.patching import Function
from layerclock._frameworks.torch import hooks
from layerclock._frameworks.torch.private_torch import is_tracing
from layerclock._frameworks.torch.session import TorchSession, sessions
from layerclock._frameworks.torch.tracker import thread
from layerclock._model.records import Signal
from layerclock._runtime.registry import guarded

_NO_KEYWORDS: dict[str, Any] = {}


def install(undo: ExitStack, library: KerasLibrary) -> None:
    # There are several kinds of call. So for the cursor, the method is among the arguments.
    def run(layer: Any, original: Function, args: Any, kwargs: Any) -> Any:
        return original(layer, *args, **kwargs)

    def call_in_python(layer: Any, call: Any, _: Any) -> Any:
        original, args, kwargs = call
        if not _may_have_row(library, layer, args, kwargs):
            return original(layer, *args, **kwargs)
        return hooks.follow(original, layer, args, kwargs)

    def leave(layer: Any, call: Any, *rest: Any) -> None:
        hooks.leave(layer, call[1], *rest)

    call_natively = hooks.repeating(run, None, None, call_in_python, leave)

    def call(original: Function, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        return call_natively(thread.capsule, layer, (original, args, kwargs), _NO_KEYWORDS)

    library.hook_layer_calls(undo, call)
    undo.callback(setattr, TorchSession, "followed_elsewhere", ())
    TorchSession.followed_elsewhere = (library.node_type,)


@guarded
def _may_have_row(library: KerasLibrary, layer: Any, args: Any, kwargs: Any) -> bool:
    positions = thread.tracker.positions.values()
    # As for the cell of an RNN, which is called for each time step.
    is_sealed = len(positions) == len(sessions) and all(at.attribution.sealed for at in positions)
    if is_sealed or is_tracing() or library.is_symbolic(args, kwargs):
        return False
    if not getattr(layer, "built", True):
        for session in {*sessions.holding(layer), *(at.replica.session for at in positions)}:
            session.journal.signal(Signal.WARM_UP)
    return True
