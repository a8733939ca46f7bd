"""For `layerclock run`: instrument each model as a script starts to train it."""

from __future__ import annotations

import sys
import weakref
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from layerclock._errors import LayerclockError, log
from layerclock._frameworks.dispatch import FRAMEWORKS, framework_for
from layerclock._frameworks.patching import AfterImport
from layerclock._frameworks.protocol import Framework
from layerclock._model.profile import Profile
from layerclock._runtime.selection import Selection


@dataclass
class _Trained:
    model: weakref.ref[Any]
    kept: Any = None  # the model, where no end of its training is known
    profile: Profile | None = None  # as of the last end


class ScriptWatch:
    """A library is hooked when the script imports it, as the script may first set it up."""

    def __init__(self, selection: Selection) -> None:
        self._selection = selection
        self._trained: dict[int, _Trained] = {}  # by the id of the model, while that lives
        self._all: list[_Trained] = []
        sys.meta_path[:0] = [
            AfterImport(library, partial(follow, self))
            for entry in FRAMEWORKS
            for library, follow in entry.script_hooks.items()
        ]

    def notice(self, model: Any, is_sure: bool, has_end: bool) -> Framework | None:
        """The script is about to train `model` or, unless `is_sure`, just to call it.

        Return its framework if it is being trained. With `has_end`, `update` will be called then.
        """
        try:
            framework = framework_for(model)
            if framework.sessions.own_runs or not (is_sure or framework.records_gradients()):
                return None
            trained = self._trained.get(id(model))
            if trained is None or trained.model() is not model:
                trained = self._trained[id(model)] = _Trained(weakref.ref(model))
                self._all.append(trained)
                if id(model) not in framework.sessions:  # else the script has its own settings
                    framework.instrument(model, self._selection)
            trained.kept = None if has_end else model
        except Exception as error:
            log.warning("layerclock: %r is not timed. %s", model.name, error)
            return None
        return framework

    def update(self, model: Any) -> None:
        """Take its profile now, since a search may drop its models one by one."""
        with suppress(LayerclockError):
            self._trained[id(model)].profile = framework_for(model).report(model, None)

    def profiles(self) -> list[Profile]:
        for each in self._all:
            try:
                if (model := each.model()) is not None:
                    each.profile = framework_for(model).report(model, None)
            except LayerclockError as error:
                if each.profile is None:
                    log.warning("layerclock: %s", error)
        return [each.profile for each in self._all if each.profile]
