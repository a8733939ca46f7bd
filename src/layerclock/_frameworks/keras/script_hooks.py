"""For `layerclock run`: see a script start to use a Keras model.

This runs while Keras, and perhaps its backend, are still being imported, so it loads neither.
"""

from __future__ import annotations

import threading
from functools import partial, wraps
from typing import TYPE_CHECKING, Any

from layerclock._errors import LayerclockError
from layerclock._frameworks.keras.library import leaves_of
from layerclock._frameworks.keras.lifecycle_hooks import LOOPS, follow_loop
from layerclock._frameworks.patching import Function
from layerclock._frameworks.versions import keras_complaint

if TYPE_CHECKING:
    from layerclock._frameworks.script_watch import ScriptWatch


_CALLS = ("__call__", "stateless_call")


class _Calls(threading.local):
    depth = 0  # a model within a model is one of its layers


def follow(watch: ScriptWatch, library: Any) -> None:
    """`library` is `keras` or `tf_keras`."""
    if complaint := keras_complaint(library):
        raise LayerclockError(complaint)
    calls = _Calls()
    for method in (*LOOPS, "train_on_batch", "test_on_batch", "predict_on_batch", *_CALLS):
        if hasattr(library.Model, method):
            _hook(watch, calls, library.Model, method)


def _hook(watch: ScriptWatch, calls: _Calls, base: Any, method: str) -> None:
    own = vars(base).get(method)  # tf_keras defines it here, Keras 3 further up
    loop = LOOPS.get(method)
    trains = None if method in _CALLS else method in ("fit", "train_on_batch")

    @wraps(getattr(base, method))
    def original(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        """It is looked up late, as instrumenting a model hooks the class that defines it."""
        call = partial(own, model) if own else getattr(super(base, model), method)
        return call(*args, **kwargs)

    def hook(call: Function, arguments: Any, kwargs: Any) -> Any:
        model, *args = arguments
        is_use = not calls.depth and (trains is not None or not _only_builds(args, kwargs))
        framework = watch.notice(model, trains, has_end=bool(loop)) if is_use else None
        if own and framework and loop:  # the usual hook on this loop came too late for this call
            call = partial(follow_loop, loop, framework.sessions, own)
        calls.depth += 1
        try:
            return call(model, *args, **kwargs)
        finally:
            calls.depth -= 1
            if framework and loop:
                watch.update(model)

    @wraps(original)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        return hook(original, args, kwargs)

    setattr(base, method, watch.stand_in(base, original, hook) or hooked)


def _only_builds(args: Any, kwargs: Any) -> bool:
    """Whether a call has symbolic inputs, as when the model becomes a layer of another."""
    return any("KerasTensor" in type(each).__name__ for each in leaves_of((args, kwargs)))
