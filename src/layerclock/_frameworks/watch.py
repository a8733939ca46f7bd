"""Instrument a model for a while, keep the profile and print it."""

from __future__ import annotations

from typing import Any

from layerclock._errors import LayerclockError, log
from layerclock._frameworks.dispatch import framework_for
from layerclock._model.profile import Profile
from layerclock._runtime.selection import Selection


class Watch:
    """Once it has started it raises nothing, as the user's run may have more to do."""

    def __init__(self, selection: Selection) -> None:
        self.selection = selection
        self._model: Any = None
        self._profile: Profile | None = None

    @property
    def running(self) -> bool:
        return self._model is not None

    @property
    def profile(self) -> Profile | None:
        if not self.running:
            return self._profile
        try:
            return framework_for(self._model).report(self._model, None)
        except LayerclockError:
            return None

    def start(self, model: object) -> None:
        framework_for(model).instrument(model, self.selection)
        self._model, self._profile = model, None

    def stop(self) -> None:
        if not self.running:
            return
        try:
            self._profile = framework_for(self._model).report(self._model, None)
        except Exception as error:
            log.warning("layerclock: %s", error)
        finally:
            self.forget(self._profile)

    def forget(self, kept: Profile | None = None) -> None:
        model, self._model, self._profile = self._model, None, kept
        if model is not None:
            framework_for(model).remove(model)

    def show(self) -> None:
        try:
            if self._profile is not None:
                print(self._profile)
        except Exception as error:
            log.warning("layerclock: the table could not be printed: %r", error)
