"""Put back whatever running a layer changes: variables, random streams and pending losses."""

from __future__ import annotations

import random
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from layerclock._frameworks.keras.library import libraries


@contextmanager
def restoring_random_state(*backend_seeds: Any) -> Iterator[None]:
    """Those that live in Python. Keras draws the seeds of new layers from them."""
    with ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        for seeds in (*backend_seeds, *_global_state()):
            if isinstance(seeds, random.Random):
                undo.callback(seeds.setstate, seeds.getstate())
        yield


class VariableBackup:
    """Remembers variables as they are when it first sees them, until `undo` closes.

    A backend that has variables of its own, besides those of Keras, overrides the last two methods.
    """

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
        held = (each for holder in (*self._members, *_global_state()) for each in held_by(holder))
        for variable in (*captured, *(v for each in held for v in self.variables_of(each))):
            self.keep(variable)

    def keep(self, variable: Any) -> None:
        if id(variable) not in self._seen:
            self._seen.add(id(variable))
            self._undo.callback(variable.assign, self.copy_of(variable))

    def variables_of(self, holder: Any) -> list[Any]:
        return [variable for library in libraries for variable in library.state_of(holder)]

    def copy_of(self, variable: Any) -> Any:
        return np.array(variable.numpy())


def _global_state() -> list[Any]:
    return [each for library in libraries for each in library.global_state()]


def _refill(collection: Any, earlier: Any) -> None:
    collection.clear()
    (collection.extend if isinstance(collection, list) else collection.update)(earlier)


def held_by(holder: Any) -> Iterator[Any]:
    """A layer or module, and its attributes, such as optimizers, metrics and generators."""
    for value in [holder, *getattr(holder, "__dict__", {}).values()]:
        yield from value if isinstance(value, list | tuple) else [value]
