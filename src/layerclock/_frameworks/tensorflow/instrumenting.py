"""Make the session of a model, and put the hooks for it in place."""

from __future__ import annotations

from typing import Any

from layerclock._frameworks.keras.library import libraries
from layerclock._frameworks.tensorflow import anatomy, gpus
from layerclock._frameworks.tensorflow.costs import batch_sizes
from layerclock._frameworks.tensorflow.hooks import (
    gradient_hooks,
    keras_hooks,
    module_hooks,
    op_labels,
    phase_hooks,
    replica_hooks,
    update_hooks,
)
from layerclock._frameworks.tensorflow.markers import function_calls
from layerclock._frameworks.tensorflow.op import op_library
from layerclock._frameworks.tensorflow.session import TensorFlowSession, sessions
from layerclock._runtime.selection import Selection

_HOOKS = (gradient_hooks, op_labels, phase_hooks, replica_hooks, update_hooks, function_calls)


def new_session(model: Any, selection: Selection) -> TensorFlowSession:
    """Better an error before training starts than wrong figures, or none, after it."""
    gpus.check()
    op_library.load()
    session = TensorFlowSession(model, selection)
    session.check_patterns()
    return session


def install_hooks(session: TensorFlowSession) -> None:
    for hooks in _HOOKS:
        sessions.install(hooks.install)
    for library in libraries.on("tensorflow"):
        sessions.install(keras_hooks.install, library)
        if session.selection.costs:
            sessions.install(batch_sizes.install, library)
    if anatomy.is_plain_module(session.model()):
        module_hooks.hook_modules_of(session)
