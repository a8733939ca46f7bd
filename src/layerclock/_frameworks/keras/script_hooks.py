"""For `layerclock run`: see a script start to train a Keras model.

This runs while Keras, and perhaps its backend, are still being imported, so it loads neither.
"""

from __future__ import annotations

import threading
from functools import partial, wraps
from typing import TYPE_CHECKING, Any

from layerclock._errors import LayerclockError
from layerclock._frameworks.keras.lifecycle_hooks import follow_fit
from layerclock._frameworks.versions import keras_complaint

if TYPE_CHECKING:
    from layerclock._frameworks.script_watch import ScriptWatch


class _Calls(threading.local):
    depth = 0  # a model within a model is one of its layers


def follow(watch: ScriptWatch, library: Any) -> None:
    """`library` is `keras` or `tf_keras`."""
    if complaint := keras_complaint(library):
        raise LayerclockError(complaint)
    calls = _Calls()
    for method in ("fit", "train_on_batch", "__call__"):
        _hook(watch, calls, library.Model, method)


def _hook(watch: ScriptWatch, calls: _Calls, base: Any, method: str) -> None:
    own = vars(base).get(method)  # tf_keras defines it here, Keras 3 further up
    is_fit = method == "fit"

    @wraps(getattr(base, method))
    def hooked(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        framework = None if calls.depth else watch.notice(model, method != "__call__", is_fit)
        call = partial(own, model) if own else getattr(super(base, model), method)
        if own and framework and is_fit:  # the usual hook on `fit` came too late for this call
            call = partial(follow_fit, framework.sessions, own, model)
        calls.depth += 1
        try:
            return call(*args, **kwargs)
        finally:
            calls.depth -= 1
            if framework and is_fit:
                watch.update(model)

    setattr(base, method, hooked)
