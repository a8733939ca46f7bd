"""Put back whatever running a model changes: variables, random streams and pending losses."""

from __future__ import annotations

import random
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import tensorflow as tf

from layerclock._frameworks.keras.library import libraries
from layerclock._frameworks.patching import Function
from layerclock._frameworks.tensorflow import private_tf


@contextmanager
def restoring_random_state() -> Iterator[None]:
    """Those that live in Python. Keras and TensorFlow draw their seeds from them."""
    with ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        others = [each for library in libraries for each in library.global_state()]
        for seeds in (private_tf.op_seeds(), *others):
            if isinstance(seeds, random.Random):
                undo.callback(seeds.setstate, seeds.getstate())
        yield


class VariableBackup:
    """Remembers variables as they are when it first sees them, until `undo` closes."""

    def __init__(self, undo: ExitStack, members: Iterable[Any]) -> None:
        self._undo, self._members = undo, list(members)
        self._seen: set[int] = set()
        for member in self._members:
            library = libraries.of(member)
            for pending in library.pending_losses(member) if library else ():
                undo.callback(_refill, pending, pending.copy())
        self.add(())

    def add(self, captured: Iterable[Any]) -> None:
        """Also looks through the members again, which may have been built since."""
        holders = [*self._members, private_tf.global_generator()]
        holders += [each for library in libraries for each in library.global_state()]
        for variable in (*captured, *(v for holder in holders for v in _variables_of(holder))):
            self._add(variable)

    def including_new_variables(self) -> Any:
        """For eager steps, where a variable is made and changed with no moment in between."""

        def create(next_creator: Function, **options: Any) -> Any:
            self._add(variable := next_creator(**options))
            return variable

        return tf.variable_creator_scope(create)

    def _add(self, variable: Any) -> None:
        if id(variable) not in self._seen:
            self._seen.add(id(variable))
            self._undo.callback(variable.assign, variable.read_value())


def _refill(collection: Any, earlier: Any) -> None:
    collection.clear()
    (collection.extend if isinstance(collection, list) else collection.update)(earlier)


def _variables_of(holder: Any) -> Iterator[Any]:
    """Those of a layer or module, and of the optimizers, metrics and generators that it holds."""
    attributes = [holder, *vars(holder).values()] if holder is not None else []
    for value in attributes:
        for each in value if isinstance(value, list | tuple) else [value]:
            if isinstance(each, tf.random.Generator):
                yield each.state
            elif isinstance(each, tf.Variable):
                yield each
            else:
                yield from (v for library in libraries for v in library.state_of(each))
