"""Make the session of a model, and put the hooks for it in place."""

from __future__ import annotations

from typing import Any

from layerclock._frameworks.jax import ahead_of_time, compiling, handlers, programs, queue
from layerclock._frameworks.jax.keras import hooks as keras_hooks
from layerclock._frameworks.jax.modules import attribute_hooks, outline
from layerclock._frameworks.jax.modules.reading import library_of
from layerclock._frameworks.jax.session import JaxSession, sessions
from layerclock._frameworks.keras import anatomy as keras_anatomy
from layerclock._frameworks.keras.library import libraries
from layerclock._runtime.selection import Selection


def subject_of(model: Any) -> Any:
    """What the runtime knows it as."""
    return model if libraries.of(model) else _module_hooks(model).outline_of(model)


def new_session(model: Any, selection: Selection) -> JaxSession:
    session = session_for(subject_of(model), selection)
    session.check_patterns()
    return session


def session_for(subject: Any, selection: Selection) -> JaxSession:
    """Better an error before training starts than wrong figures, or none, after it."""
    handlers.check(device := queue.default_device())
    handlers.load()
    queue.wait_for((device,))  # which compiles its marker now, and not in a step
    is_outline = isinstance(subject, outline.Part)
    session = JaxSession(subject, selection, outline if is_outline else keras_anatomy)
    session.outline = subject if is_outline else None
    return session


def hook_programs() -> None:
    for hooks in (compiling, programs, ahead_of_time):
        sessions.install(hooks.install)


def install_hooks(session: JaxSession, model: Any) -> None:
    hook_programs()
    if session.selection.costs:
        sessions.install(programs.note_late_errors)
    for library in libraries.on("jax"):
        sessions.install(keras_hooks.install, library)
    if session.outline is None:
        keras_hooks.hook_steps_of(model)
    else:
        _module_hooks(model).hook(session.outline, model)


def _module_hooks(model: Any) -> Any:
    if library_of(model) != "flax.linen":
        return attribute_hooks
    from layerclock._frameworks.jax.modules import linen

    return linen
