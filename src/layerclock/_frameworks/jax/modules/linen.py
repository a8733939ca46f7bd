"""Follow the modules of Flax Linen. They are made within each call, but know their own path."""

from __future__ import annotations

import dataclasses
import functools
import math
import threading
import weakref
from collections.abc import Hashable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

import jax
from flax import linen

from layerclock._frameworks.jax import labels, private_jax
from layerclock._frameworks.jax.labels import Entered
from layerclock._frameworks.jax.modules import private_linen
from layerclock._frameworks.jax.modules.outline import Part, new_part
from layerclock._frameworks.jax.session import JaxSession, sessions
from layerclock._frameworks.patching import Function
from layerclock._runtime.registry import guarded
from layerclock._runtime.weights import bytes_of


class _Model(NamedTuple):
    """An instrumented one, while it is being called."""

    outline: Part
    path: tuple[str, ...]  # within a larger model, if it is part of one
    params: Any


class _Thread(threading.local):
    models: tuple[_Model, ...] = ()
    innermost: Any = None


_thread = _Thread()
_sizes: weakref.WeakKeyDictionary[Part, Hashable] = weakref.WeakKeyDictionary()


def outline_of(model: Any) -> Part:
    """That of an instrumented model of the same class and sizes, or else a new one."""
    if session := _session_for(model):
        return session.outline  # type: ignore[no-any-return]
    _sizes[root := new_part(type(model))] = _sizes_of(model)
    return root


def hook(root: Part, model: Any) -> None:
    sessions.install(_install)


def _install(undo: ExitStack) -> None:
    private_linen.hook_methods(undo, _call_method)


def _call_method(original: Function, module: Any, method: Any, args: Any, kwargs: Any) -> Any:
    call = functools.partial(original, module, method, args, kwargs)
    is_setup = getattr(method, "__name__", "") == "setup"
    outer, caller = _thread.models, _thread.innermost
    if module.scope is None or is_setup or module.is_initializing() or _is_same(module, caller):
        return call()
    try:
        # A module that is applied within another has variables and paths of its own.
        models = outer if module.path else ()
        _thread.models, _thread.innermost = _with(models, module) or models, module
        if not private_jax.is_tracing():
            holders = (sessions.get(id(each.outline)) for each in _thread.models)
            return labels.eager_call(list(filter(None, holders)), call)
        return labels.traced_call(_labels_for(module) or [], call, (args, kwargs))
    finally:
        _thread.models, _thread.innermost = outer, caller


def _is_same(module: Any, caller: Any) -> bool:
    """A method that calls another, or that a transformation calls on a clone."""
    return caller is not None and module.path == caller.path and isinstance(caller, type(module))


@guarded
def _with(models: tuple[_Model, ...], module: Any) -> tuple[_Model, ...]:
    """A part of a bound model may be called from outside."""
    for each in _lineage(module) if _thread.innermost is None else [module]:
        if session := _session_for(each):
            params = each.variables.get("params", {})
            _measure(session.outline, params, ())
            return (*models, _Model(session.outline, each.path, params))
    return models


@guarded
def _labels_for(module: Any) -> list[Entered]:
    found, path = [], module.path
    for part, start, params in _thread.models:
        if path[: len(start)] != start:
            continue
        kinds = {each.path: type(each) for each in _lineage(module)}
        for length, name in enumerate(path[len(start) :], len(start) + 1):
            if name not in part.parts:
                part.parts[name] = new_part(kinds.get(path[:length], linen.Module))
            part, params = part.parts[name], params.get(name, {})
            _measure(part, params, path[len(start) : length])
        found.append(labels.for_layer(part))
    return found


def _lineage(module: Any) -> Iterator[Any]:
    while isinstance(module, linen.Module) and module.scope is not None:
        yield module
        module = module.parent


def _measure(part: Part, params: Any, path: tuple[str, ...]) -> None:
    leaves = jax.tree.leaves_with_path(params)
    weights = {(*path, *map(_name_of, keys)): x for keys, x in leaves if hasattr(x, "dtype")}
    part.params = sum(math.prod(each.shape) for each in weights.values())
    part.sizes = {key: bytes_of(each.shape, each.dtype) for key, each in weights.items()}


def _name_of(key: Any) -> str:
    return str(getattr(key, "key", key))


def _session_for(module: Any) -> JaxSession | None:
    alike = (x for x in list(sessions.values()) if x.outline and x.outline.kind is type(module))
    return next((each for each in alike if _sizes.get(each.outline) == _sizes_of(module)), None)


def _sizes_of(value: Any) -> Hashable:
    """The whole numbers in its fields. Flags and rates differ between training and evaluation."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = (each.name for each in dataclasses.fields(value))
        value = {x: getattr(value, x, None) for x in names if x not in ("parent", "name")}
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return tuple(map(_sizes_of, value))
    return value if type(value) is int else None
