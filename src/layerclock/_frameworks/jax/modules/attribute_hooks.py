"""Follow the calls of the modules of Flax NNX and Equinox, which have no common `__call__`."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple

from layerclock._frameworks.jax import jaxprs, labels, private_jax
from layerclock._frameworks.jax.labels import Entered
from layerclock._frameworks.jax.modules.copies import Copy, Member, Operands
from layerclock._frameworks.jax.modules.outline import Part
from layerclock._frameworks.jax.modules.reading import Reading, is_module
from layerclock._frameworks.jax.session import JaxSession, sessions
from layerclock._frameworks.patching import Function, Patch, defining_class
from layerclock._runtime.registry import guarded
from layerclock._runtime.scopes import Kind, Scope


class _Known(NamedTuple):
    copy: Copy
    reading: Reading


class _Thread(threading.local):
    known: tuple[_Known, ...] = ()  # the copies that are being called, outermost first
    innermost: Any = None


_thread = _Thread()
_originals: weakref.WeakKeyDictionary[Part, weakref.ref[Any]] = weakref.WeakKeyDictionary()


def outline_of(model: Any) -> Part:
    """That of an instrumented model of the same class and sizes, or else a new one."""
    found = Reading(model).outline
    same = (each for each in _outlines(type(model)) if each.admits(found) and found.admits(each))
    root = next((x for x in _outlines(type(model)) if _original_of(x) is model), None)
    if root is not None:
        root.become(found)
    else:
        root = next(same, found)
    return root


def hook(root: Part, model: Any) -> None:
    _originals[root] = weakref.ref(model)
    _hook_classes(root)
    sessions.install(private_jax.hook_primitives, _bind)


def _hook_classes(root: Part) -> None:
    for kind in {part.kind for part in root.members()}:
        if owner := defining_class(kind, "__call__"):
            sessions.install(_hook_class, owner)


def _hook_class(undo: ExitStack, owner: type) -> None:
    patch = Patch(undo, owner, "__call__")
    method: Any = patch.original

    @functools.wraps(method)
    def call_module(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        bound = method.__get__(module, type(module)) if hasattr(method, "__get__") else method
        call = functools.partial(bound, *args, **kwargs)
        if patch.is_buried or module is _thread.innermost:  # as through `super()`
            return call()
        if not private_jax.is_tracing():
            holders = [each for each in sessions.values() if _is_of(each, type(module))]
            return labels.eager_call(holders, call)
        outer, innermost = _thread.known, _thread.innermost
        try:
            _thread.known, _thread.innermost = _with(outer, module) or outer, module
            return labels.traced_call(list(_labels_for(module)), call, (args, kwargs))
        finally:
            _thread.known, _thread.innermost = outer, innermost

    patch.apply(call_module)


@guarded
def _with(known: tuple[_Known, ...], module: Any) -> tuple[_Known, ...]:
    """Also the copy that `module` is a part of, and the instrumented model that it is a copy of."""
    if not any(id(module) in each.reading.modules for each in known):
        reading = _holder_of(module)
        known = (*known, _Known(_copy_of(reading, known), reading))
    models = (reading.modules.get(id(module)) for copy, reading in known if copy.model)
    is_root = any(found and not found[0] for found in models)
    if not is_root and any(_outlines(type(module))):
        reading = Reading(module)
        if (copy := _copy_of(reading, known)).model:
            known = (*known, _Known(copy, reading))
    return known


def _holder_of(module: Any) -> Reading:
    """In `model.encoder(x)` no hook sees `model`, but the traced function has it in a variable."""
    for frame in private_jax.traced_frames():
        values = list(frame.f_locals.values())
        values += (x for each in values[:] if type(each) in (tuple, list) for x in each[:8])
        lists = (x for x in values if type(x) in (tuple, list) and id(module) in map(id, x))
        for reading in map(Reading, (*lists, *filter(is_module, values))):
            if id(module) in reading.modules and any(_fit(reading.outline)):
                return reading
    return Reading(module)


def _fit(copy: Part) -> Iterator[bool]:
    """Whether it is like each part of each instrumented model."""
    roots = (each.outline for each in list(sessions.values()) if each.outline)
    return (part.admits(copy) for root in roots for part in root.members())


def _copy_of(reading: Reading, known: tuple[_Known, ...]) -> Copy:
    weights = [weight for _, weight in reading.weights.values()]
    is_traced = any(isinstance(each, private_jax.Tracer) for each in weights)
    return Copy(reading.outline, _model_for(reading.outline), _owners(weights, known), is_traced)


def _model_for(copy: Part) -> Part | None:
    """The user may have changed an NNX model in place since."""
    for root in _outlines(copy.kind):
        if not root.admits(copy) and (original := _original_of(root)) is not None:
            root.become(Reading(original).outline)
            _hook_classes(root)
        if root.admits(copy):
            return root
    return None


def _labels_for(module: Any) -> Iterator[Entered]:
    for copy, reading in _thread.known:
        if (found := reading.modules.get(id(module))) is None:
            continue
        layer = copy.model.at(found[0]) if copy.model else None
        if layer is not None and not found[0]:
            label = labels.for_layer(layer)
        else:
            label = Entered(Scope(Kind.LAYER, traced=True))
        label.module = Member(copy, found[0])
        yield label


def _bind(original: Function, primitive: Any, /, *operands: Any, **parameters: Any) -> Any:
    if _thread.known and (label := _operands_label(primitive, operands, parameters)):
        with private_jax.on_name_stack(label):
            return original(primitive, *operands, **parameters)
    return original(primitive, *operands, **parameters)


@guarded
def _operands_label(primitive: Any, operands: Any, parameters: dict[str, Any]) -> Operands | None:
    """Some primitives are given functions, and trace them only now."""
    may_call = "subfuns" in parameters
    if may_call or any(map(jaxprs.labels_in, jaxprs.callees(primitive, parameters))):
        return Operands(_owners(operands, _thread.known))
    return None


def _owners(arrays: Any, known: tuple[_Known, ...]) -> tuple[Member, ...]:
    found = ((copy, reading.weights.get(id(each))) for copy, reading in known for each in arrays)
    return tuple(dict.fromkeys(Member(copy, weight[0]) for copy, weight in found if weight))


def _outlines(kind: type) -> list[Part]:
    return [each.outline for each in list(sessions.values()) if _is_of(each, kind)]


def _is_of(session: JaxSession, kind: type) -> bool:
    return session.outline is not None and session.outline.kind is kind


def _original_of(root: Part) -> Any:
    return _originals[root]() if root in _originals else None
