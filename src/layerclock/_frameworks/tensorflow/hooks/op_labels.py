"""Remember the group of each op that goes on a gradient tape.

A tape keeps an op's tuple of attributes and hands that same object to the gradient function, so
the tuple carries the label. The tape holds what it would hold anyway.
"""

from __future__ import annotations

import sys
from contextlib import ExitStack
from typing import Any

from layerclock._frameworks.patching import Function, patch_all
from layerclock._frameworks.tensorflow import private_tf
from layerclock._frameworks.tensorflow.hooks.op_groups import NOWHERE, OpGroup
from layerclock._frameworks.tensorflow.hooks.trackers import current_tracker, eager_tracker


def install(undo: ExitStack) -> None:
    patch_all(undo, private_tf.OP_RECORDING, _record_op)
    undo.callback(_eager_labels.clear)
    undo.callback(stop_labelling_eager_ops)  # Ctrl-C may have struck while a scope was being left


def group_of(attrs: Any) -> OpGroup:
    return attrs.group if isinstance(attrs, _LabelledAttrs) else _eager_labels.get(attrs)


def start_labelling_eager_ops() -> bool:
    """Return False if this thread already does."""
    callbacks = private_tf.op_callbacks()
    if _label_eager_op in callbacks:
        return False
    callbacks.append(_label_eager_op)
    return True


def stop_labelling_eager_ops() -> None:
    callbacks = private_tf.op_callbacks()
    callbacks[:] = [callback for callback in callbacks if callback is not _label_eager_op]


class _LabelledAttrs(tuple[Any, ...]):
    group: OpGroup


class _EagerLabels:
    """Labels by identity, for the plain tuples that TensorFlow's C++ makes for eager ops."""

    _MIN_SWEEP = 4096

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._entries: dict[int, tuple[Any, OpGroup]] = {}
        self._sweep_at = self._MIN_SWEEP

    def add(self, attrs: Any, group: OpGroup) -> None:
        self._entries[id(attrs)] = (attrs, group)
        if len(self._entries) >= self._sweep_at:
            self._sweep()

    def get(self, attrs: Any) -> OpGroup:
        entry = self._entries.get(id(attrs))
        return entry[1] if entry else NOWHERE

    def _sweep(self) -> None:
        """Forget the tuples that no tape holds. A tuple cannot be referred to weakly."""
        unheld = (object(),)
        floor = sys.getrefcount(unheld[0])
        for key, entry in list(self._entries.items()):
            if sys.getrefcount(entry[0]) <= floor:
                self._entries.pop(key, None)
        self._sweep_at = max(self._MIN_SWEEP, 2 * len(self._entries))


_eager_labels = _EagerLabels()


def _label_eager_op(
    _type: str, _inputs: Any, attrs: Any, outputs: Any, op_name: Any = None, graph: Any = None
) -> Any:
    if graph is None and attrs and private_tf.tape_is_active():
        _eager_labels.add(attrs, eager_tracker().group)
    return outputs


def _record_op(
    original: Function, op_name: str, inputs: Any, attrs: Any, *args: Any, **kwargs: Any
) -> Any:
    labelled = _LabelledAttrs(attrs or ())
    labelled.group = current_tracker().group
    return original(op_name, inputs, labelled, *args, **kwargs)
