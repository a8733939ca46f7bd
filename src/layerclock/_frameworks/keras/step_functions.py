"""Hook the step functions that Keras makes for `fit`, `evaluate` and `predict`, and caches."""

from __future__ import annotations

import weakref
from contextlib import ExitStack
from functools import partial
from typing import Any

from layerclock._frameworks.keras.library import KerasLibrary
from layerclock._frameworks.keras.session import Sessions
from layerclock._frameworks.patching import Function, patch, wrap
from layerclock._model.records import MODES, Mode


def install(undo: ExitStack, library: KerasLibrary, sessions: Sessions, hook: Function) -> None:
    """`hook(weak reference to the model, mode, original, ...)` calls a step function."""

    def make(mode: Mode, original: Function, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        name = f"{mode}_function"
        before = getattr(model, name)
        result = original(model, *args, **kwargs)
        if (made := getattr(model, name)) is before or (session := sessions.get(id(model))) is None:
            return result
        session.note_step_function(model, mode)
        hooked: Any = wrap(made, partial(hook, weakref.ref(model), mode))
        hooked.layerclock_replaced = None
        setattr(model, name, hooked)
        return hooked if result is made else result

    for mode in MODES:
        patch(undo, library.trainer, f"make_{mode}_function", partial(make, mode))


def renew(model: Any) -> list[Function]:
    """Make the step functions that Keras has cached again, now with hooks. Return the old ones.

    Dropping them would not do, since a `fit` may be under way. Tracing stays lazy.
    """
    if getattr(model, "generate_function", None):  # KerasHub makes it again when it is needed
        model.generate_function = None
    cached = _cached(model)
    for mode, function in cached.items():
        if hasattr(made := _remake(model, mode), "layerclock_replaced"):
            made.layerclock_replaced = function
    return list(cached.values())


def restore(model: Any) -> None:
    """Give back those that were replaced, which spares compiling them again."""
    for mode, function in _cached(model).items():
        if earlier := getattr(function, "layerclock_replaced", None):
            setattr(model, f"{mode}_function", earlier)
        else:
            _remake(model, mode)


def _cached(model: Any) -> dict[Mode, Function]:
    """Those of Keras's making. One that the user has put there cannot be made again."""
    cached = {mode: getattr(model, f"{mode}_function", None) for mode in MODES}
    return {
        mode: function
        for mode, function in cached.items()
        if function and str(getattr(function, "__module__", "")).startswith(("keras.", "tf_keras."))
    }


def _remake(model: Any, mode: Mode) -> Any:
    setattr(model, f"{mode}_function", None)
    getattr(model, f"make_{mode}_function")()
    return getattr(model, f"{mode}_function")
