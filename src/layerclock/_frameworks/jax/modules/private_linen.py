"""Every private name of Flax Linen that layerclock uses."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

from flax import linen
from flax.linen import transforms

from layerclock._frameworks.patching import Function, patch


def hook_methods(undo: ExitStack, hook: Function) -> None:
    """`hook(original, module, method, args, kwargs)`. `intercept_methods` is for one thread."""
    patch(undo, linen.Module, "_call_wrapped_method", hook)
    patch(undo, transforms, "_module_fingerprint", _with_path)


def _with_path(original: Function, module: Any) -> Any:
    """Else `linen.jit` would give all blocks of a kind one trace, with the labels of the first."""
    return original(module), module.scope and module.scope.path
