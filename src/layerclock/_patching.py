"""Reversible replacement of another library's functions."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, TypeAlias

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


def replace(undo: ExitStack, owner: Any, name: str, stand_in: Function) -> None:
    original = vars(owner)[name]

    def restore() -> None:
        if vars(owner).get(name) is stand_in:  # else it would also undo somebody else's patch
            setattr(owner, name, original)

    undo.callback(restore)
    setattr(owner, name, stand_in)
