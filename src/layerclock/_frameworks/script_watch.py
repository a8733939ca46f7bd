"""For `layerclock run`: instrument each model as a script starts to use it."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from layerclock._errors import LayerclockError, log
from layerclock._export.rank_files import Rank, path_for
from layerclock._frameworks.autosave import Autosave
from layerclock._frameworks.dispatch import FRAMEWORKS, framework_for
from layerclock._frameworks.patching import AfterImport, Function
from layerclock._frameworks.protocol import Framework
from layerclock._model.profile import Profile
from layerclock._runtime.selection import Selection
from layerclock._runtime.session import Session


@dataclass
class _Used:
    model: weakref.ref[Any]
    session: Session  # which can still report once the model is gone
    is_trained: bool = False
    kept: Any = None  # the model, where no end of its training is known


class ScriptWatch:
    """A library is hooked when the script imports it, as the script may first set it up."""

    def __init__(self, selection: Selection, save_to: Path | None) -> None:
        """`save_to` is kept current with the first of the profiles."""
        self._selection, self._save_to = selection, save_to
        self._used: dict[int, _Used] = {}  # by the id of the model, while that lives
        self._all: list[_Used] = []
        self._autosave: Autosave | None = None
        self._refused: set[str] = set()
        self.before_instrumenting: Callable[[Any], None] = lambda model: None
        # For a method of a class whose calls a compiler traces: `hook(original, args, kwargs)`,
        # made so that the compiler sees only `original`. None for any other class.
        self.stand_in: Callable[[type, Function, Function], Function | None] = lambda *_: None
        sys.meta_path[:0] = [
            AfterImport(library, partial(follow, self))
            for entry in FRAMEWORKS
            for library, follow in entry.script_hooks.items()
        ]

    def notice(self, model: Any, trains: bool | None, has_end: bool) -> Framework | None:
        """The script is about to run `model`. With `trains` None, it just calls it.

        Return its framework if it is timed. With `has_end`, `update` will be called then.
        """
        try:
            framework = framework_for(model)
            if framework.sessions.own_runs:
                return None
            trains = framework.records_gradients() if trains is None else trains
            used = self._used.get(id(model))
            if used is None or used.model() is not model:
                if not trains and any(each.is_trained for each in self._all):
                    return None
                self.before_instrumenting(model)
                # The script may have instrumented it with settings of its own.
                session = framework.sessions.get(id(model))
                session = session or framework.instrument(model, self._selection)
                used = self._used[id(model)] = _Used(weakref.ref(model), session)
                self._all.append(used)
            used.session = framework.sessions.get(id(model), used.session)
            used.is_trained |= trains
            used.kept = None if has_end else model
            self._save_first()
        except Exception as error:
            name = getattr(model, "name", type(model).__name__)
            if (message := f"layerclock: {name!r} is not timed. {error}") not in self._refused:
                self._refused.add(message)
                log.warning("%s", message)
            return None
        return framework

    def is_trained(self, model: Any) -> bool:
        used = self._used.get(id(model))
        return bool(used and used.is_trained and used.model() is model and not used.session.stopped)

    def update(self, model: Any) -> None:
        """Look at its layers now, since a search may drop its models one by one."""
        used = self._used[id(model)]
        used.session = framework_for(model).sessions.get(id(model), used.session)
        used.session.describe()

    def sessions(self) -> list[Session]:
        """Those of the models that were trained, or if there are none, of all."""
        trained = [each for each in self._all if each.is_trained]
        return [each.session for each in trained or self._all]

    def finish(self) -> list[Profile]:
        if self._autosave:
            self._autosave.cancel()
        profiles = []
        for session in self.sessions():
            try:
                session.wait()
                profiles.append(session.report(None))
            except LayerclockError as error:
                log.warning("layerclock: %s", error)
        return profiles

    def _save_first(self) -> None:
        first, saving = self.sessions()[0], self._autosave
        if self._save_to and not (saving and saving.session is first):
            if saving:
                saving.cancel()
            self._autosave = Autosave(first, path_for(self._save_to, Rank.from_environment()))
