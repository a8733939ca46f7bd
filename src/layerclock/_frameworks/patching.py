"""Reversible replacement of another library's functions."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from typing import Any, TypeAlias

from layerclock._errors import log

Function: TypeAlias = Callable[..., Any]


class Patch:
    """One replaced function of a module or a class."""

    def __init__(self, undo: ExitStack, owner: Any, name: str) -> None:
        self._undo, self._owner, self._name = undo, owner, name
        self.original: Function = vars(owner)[name]
        self._stand_in: Function | None = None
        self._is_undone = False

    def apply(self, stand_in: Function) -> None:
        self._stand_in = stand_in
        self._undo.callback(self._restore)
        setattr(self._owner, self._name, stand_in)

    @property
    def is_outermost(self) -> bool:
        return vars(self._owner).get(self._name) is self._stand_in

    @property
    def is_buried(self) -> bool:
        """It could not be taken out from under another library's patch, so it must do nothing.

        Else calls would count twice after the next `instrument`.
        """
        return self._is_undone and not self.is_outermost

    def _restore(self) -> None:
        self._is_undone = True
        if self.is_outermost:
            setattr(self._owner, self._name, self.original)


def wrap(original: Function, hook: Function, patch: Patch | None = None) -> Function:
    """A stand-in for `original` that calls `hook(original, ...)`.

    It takes on the original's module, so AutoGraph converts neither it nor what it calls, exactly
    as for the framework's own function.
    """

    # A method of nanobind has None for some of these.
    names = [x for x in functools.WRAPPER_ASSIGNMENTS if getattr(original, x, None) is not None]

    @functools.wraps(original, names, updated=["__dict__"] if inspect.isfunction(original) else [])
    def hooked(*args: Any, **kwargs: Any) -> Any:
        if patch and patch.is_buried:
            return original(*args, **kwargs)
        return hook(original, *args, **kwargs)

    return hooked


def patch(undo: ExitStack, owner: Any, name: str, hook: Function) -> None:
    """Send calls of a module's function or a class's method through `hook`, until `undo` closes."""
    made = Patch(undo, owner, name)
    made.apply(wrap(made.original, hook, made))


def defining_class(kind: type, method: str) -> type | None:
    """The class to patch, among `kind` and its bases."""
    return next((each for each in kind.__mro__ if method in vars(each)), None)


def patch_all(undo: ExitStack, targets: Iterable[tuple[Any, str]], hook: Function) -> None:
    for owner, name in targets:
        patch(undo, owner, name, hook)


class AfterImport:
    """Waits for the user to import a module, since they may first set the environment for it."""

    def __init__(self, name: str, action: Callable[[Any], None]) -> None:
        self._name, self._action, self._searching = name, action, False

    def withdraw(self) -> None:
        sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not self]

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name != self._name or self._searching:
            return None
        try:
            self._searching = True
            spec = find_spec(name)
        finally:
            self._searching = False
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_act(module: Any) -> None:
                execute(module)
                try:
                    self._action(module)
                except Exception as error:
                    log.warning("layerclock: no %s model will be timed: %s", name, error)

            spec.loader.exec_module = execute_and_act  # type: ignore[method-assign]
        return spec
