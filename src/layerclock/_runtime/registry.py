"""The instrumented models, the hooks that are in place for them, and what a fault does to them."""

from __future__ import annotations

import functools
import gc
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, ClassVar, ParamSpec, TypeVar

from layerclock import _core
from layerclock._analysis.collector import collector
from layerclock._errors import LayerclockError, log, unsupported_versions
from layerclock._locks import new_lock, run_if_free
from layerclock._runtime.scopes import Kind, Scope
from layerclock._runtime.session import Session

AnySession = TypeVar("AnySession", bound=Session)
Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


class Registry(dict[int, AnySession]):
    """One framework's sessions, by the id of the model, since a layer need not be hashable."""

    instances: ClassVar[list[Registry[Any]]] = []

    def __init__(self, framework: str) -> None:
        self._framework = framework
        self._lock = new_lock()
        self._hooks = ExitStack()  # they are in place only while some model is instrumented
        self._installed: set[Hashable] = set()
        self._finalizers: dict[int, Any] = {}
        self.own_runs = 0  # how many of the sessions are for steps that layerclock runs itself
        self.changes = 0  # for caches that depend on which models are instrumented
        self.instances.append(self)

    @contextmanager
    def adding(self, session: AnySession) -> Iterator[AnySession | None]:
        """Give the session that it replaces. If the block fails, the model is not instrumented."""
        key = id(model := session.model())
        with self._lock:
            if previous := self.get(key):
                previous.stop()
            else:
                self._finalizers[key] = weakref.finalize(model, self._forget, key)
                self._finalizers[key].atexit = False
            self[key] = session
            self.changes += 1
            if _core.on_garbage_collection not in gc.callbacks:
                gc.callbacks.append(_core.on_garbage_collection)
            try:
                yield previous
            except BaseException:
                self.remove(key)
                raise

    @contextmanager
    def isolating(self, session: AnySession) -> Iterator[None]:
        """Add a session for a while. Those that share a layer with it are set aside."""
        key = id(session.model())
        with self._lock:
            members = session.tree.members()
            shared = [k for k, other in list(self.items()) if any(map(other.tree.node_of, members))]
            aside = {each: self.pop(each) for each in shared}
            self[key] = session
            self.own_runs += 1
            self.changes += 1
        try:
            yield
        finally:
            with self._lock:
                del self[key]
                self.update(aside)
                self.own_runs -= 1
                self._end(session)

    def install(self, hooks: Callable[..., None], *args: object) -> None:
        """Call `hooks(undo, *args)`, unless they are in place. They go with the last session."""
        with self._lock:
            if (hooks, *args) not in self._installed:
                self._installed.add((hooks, *args))
                try:
                    hooks(self._hooks, *args)
                except (AttributeError, KeyError) as error:
                    raise unsupported_versions(self._framework, error) from error

    def remove(self, model_id: int) -> AnySession | None:
        with self._lock:
            if session := self.pop(model_id, None):
                self._finalizers.pop(model_id).detach()
                self._end(session)
            return session

    def session_of(self, model: Any, name: str) -> AnySession:
        if id(model) not in self:
            raise not_instrumented(name)
        return self[id(model)]

    def holding(self, layer: Any) -> list[AnySession]:
        """The sessions of which `layer` is the model, or a part."""
        return [
            each for each in list(self.values()) if not each.stopped and each.tree.includes(layer)
        ]

    def last_called(self, model: weakref.ref[Any] | None) -> AnySession | None:
        """Who gets a region outside any step: the model called last, or else the newest."""
        return (self.get(id(model())) if model else None) or next(reversed(self.values()), None)

    def starting_with(self, scope: Scope, last_model: weakref.ref[Any] | None) -> list[AnySession]:
        """Who may begin a step with the user's block. A region gets one model, as its subject."""
        if scope.kind is Kind.REGION and (last := self.last_called(last_model)):
            scope.subject = last.model
            return [last]
        return list(self.values())

    def _forget(self, model_id: int) -> None:
        """A model may be freed in any thread and under any lock, so this must not wait."""
        if run_if_free(self._lock, lambda: self.remove(model_id)):
            return
        if session := self.pop(model_id, None):  # the hooks go with the next model that does
            self._finalizers.pop(model_id, None)
            session.stop()
            self.changes += 1

    def _end(self, session: AnySession) -> None:
        session.stop()
        self.changes += 1
        if not self:
            self._hooks.close()
            self._installed.clear()
        if not any(self.instances):  # all frameworks share the CUDA events
            collector.release_events()
            with suppress(ValueError):
                gc.callbacks.remove(_core.on_garbage_collection)


def not_instrumented(name: str) -> LayerclockError:
    return LayerclockError(
        f"{name!r} is not instrumented. Call layerclock.instrument(model) before "
        "training it. A copy, a loaded model or a part of a model needs its own call."
    )


def stop_timing(error: Exception) -> None:
    """After a fault in layerclock no record can be trusted, but training must go on."""
    log.debug("layerclock: internal error", exc_info=error)
    for session in [each for registry in Registry.instances for each in list(registry.values())]:
        if not session.stopped:
            session.stop()
            session.complain(
                f"Timing stopped after an internal error ({error!r}). Training is not "
                "affected. Call instrument() again to resume."
            )


def guarded(function: Callable[Parameters, Result]) -> Callable[Parameters, Result | None]:
    """For bookkeeping that runs inside the user's training. After a fault it returns None."""

    @functools.wraps(function)
    def call(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result | None:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            stop_timing(error)
            return None

    return call
