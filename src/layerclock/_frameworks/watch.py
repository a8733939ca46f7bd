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
        self._is_paused = False
        self._profile: Profile | None = None

    @property
    def running(self) -> bool:
        return self._model is not None and not self._is_paused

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
        self._model, self._profile, self._is_paused = model, None, False

    def pause(self, is_paused: bool = True) -> None:
        """Unlike starting and stopping, this has no step traced again."""
        self._is_paused = is_paused
        if session := framework_for(self._model).sessions.get(id(self._model)):
            session.paused = is_paused

    def keep_profile(self) -> None:
        try:
            if self.running:
                self._profile = framework_for(self._model).report(self._model, None)
        except Exception as error:
            log.warning("layerclock: %s", error)

    def stop(self) -> None:
        try:
            self.keep_profile()
        finally:
            self.forget(self._profile)

    def forget(self, kept: Profile | None = None) -> None:
        model, self._model, self._profile = self._model, None, kept
        if model is not None:
            framework_for(model).remove(model)

    def show(self, instead: Profile | None = None) -> None:
        try:
            if profile := instead or self._profile:
                print(profile)
        except Exception as error:
            log.warning("layerclock: the table could not be printed: %r", error)
