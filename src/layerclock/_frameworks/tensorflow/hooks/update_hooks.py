"""Within the optimizer's phase, follow its work on the weights of each large layer.

Every optimizer of both Keras libraries hands each weight to the strategy's `update`, for its step
and for its decay. Small weights get no marker, which would cost as much as their update.
"""

from __future__ import annotations

import math
import weakref
from contextlib import ExitStack
from typing import Any

from layerclock._frameworks.patching import Function, patch_all
from layerclock._frameworks.tensorflow import anatomy, private_tf
from layerclock._frameworks.tensorflow.hooks.scopes import Inside
from layerclock._frameworks.tensorflow.hooks.trackers import current_tracker
from layerclock._frameworks.tensorflow.session import TensorFlowSession, sessions
from layerclock._runtime.registry import guarded
from layerclock._runtime.scopes import Kind, Scope

_LARGE = 2**17  # elements


def install(undo: ExitStack) -> None:
    patch_all(undo, private_tf.UPDATES, _update)


def _update(original: Function, strategy: Any, /, *args: Any, **kwargs: Any) -> Any:
    stack = current_tracker().group.stack
    is_optimizer = bool(stack) and stack[-1].kind is Kind.PHASE and stack[-1].phase == "optimizer"
    # The trace of a branch, as for loss scaling, starts with no scopes. XLA's stays in one piece.
    may_be = is_optimizer or not (
        stack or private_tf.executing_eagerly() or private_tf.is_for_xla()
    )
    if not (may_be and args and (layer := _holder_of(args[0]))):
        return original(strategy, *args, **kwargs)
    with Inside(Scope(Kind.UPDATE, layer)):
        return original(strategy, *args, **kwargs)


@guarded
def _holder_of(variable: Any) -> weakref.ref[Any] | None:
    """None unless it is a weight of a layer that has a large one."""
    key = private_tf.variable_id(variable)
    for session in list(sessions.values()) if key else ():
        if key not in session.large_layers and _is_large(variable):
            session.large_layers |= {key: None} | _large_layers(session)
        if layer := session.large_layers.get(key):
            return layer
    return None


def _large_layers(session: TensorFlowSession) -> dict[Any, weakref.ref[Any] | None]:
    """A layer's small weights are updated right after its large one, and share its markers."""
    session.tree.refresh()
    holders, weights = session.holders(), anatomy.weights_of(session.model())
    nodes = [(weight, holders[id(weight)][0]) for weight in weights if id(weight) in holders]
    large = {node for weight, node in nodes if _is_large(weight)}
    return {private_tf.variable_id(w): weakref.ref(n.layer()) for w, n in nodes if n in large}


def _is_large(weight: Any) -> bool:
    return math.prod(size or 0 for size in weight.shape) >= _LARGE
