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


def wrap(original: Function, hook: Function) -> Function:
    """A stand-in for `original` that calls `hook(original, ...)`.

    It takes on the original's module, so AutoGraph converts neither it nor what it calls, exactly
    as for the framework's own function.
    """

    @functools.wraps(original, updated=["__dict__"] if inspect.isfunction(original) else [])
    def hooked(*args: Any, **kwargs: Any) -> Any:
        return hook(original, *args, **kwargs)

    return hooked


def patch(undo: ExitStack, owner: Any, name: str, hook: Function) -> None:
    """Send calls of a module's function or a class's method through `hook`, until `undo` closes."""
    replace(undo, owner, name, wrap(vars(owner)[name], hook))


def patch_all(undo: ExitStack, targets: Iterable[tuple[Any, str]], hook: Function) -> None:
    for owner, name in targets:
        patch(undo, owner, name, hook)


def replace(undo: ExitStack, owner: Any, name: str, stand_in: Function) -> None:
    original = vars(owner)[name]

    def restore() -> None:
        if vars(owner).get(name) is stand_in:  # else it would also undo somebody else's patch
            setattr(owner, name, original)

    undo.callback(restore)
    setattr(owner, name, stand_in)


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
