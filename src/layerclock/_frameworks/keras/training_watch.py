"""Instrument each Keras model as a script starts to train it."""

from __future__ import annotations

import threading
import weakref
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any

from layerclock._errors import LayerclockError, log
from layerclock._frameworks.dispatch import adapter_for
from layerclock._frameworks.versions import keras_complaint
from layerclock._model.profile import Profile
from layerclock._runtime.selection import Selection


@dataclass
class _Trained:
    model: weakref.ref[Any]
    kept: Any = None  # the model, where no end of its training is known
    profile: Profile | None = None  # as of the end of its last `fit`


class _Calls(threading.local):
    depth = 0  # a model within a model is one of its layers


class TrainingWatch:
    """It runs while Keras, and perhaps TensorFlow, are being imported, so it imports little."""

    def __init__(self, selection: Selection) -> None:
        self._selection = selection
        self._trained: list[_Trained] = []
        self._calls = _Calls()

    def follow(self, library: Any) -> None:
        """`library` is `keras` or `tf_keras`."""
        if complaint := keras_complaint(library):
            raise LayerclockError(complaint)
        for method in ("fit", "train_on_batch", "__call__"):
            self._hook(library.Model, method)

    def profiles(self) -> list[Profile]:
        for each in self._trained:
            self._update(each, complain=True)
        return [each.profile for each in self._trained if each.profile]

    def _hook(self, base: Any, method: str) -> None:
        own = vars(base).get(method)  # tf_keras defines it here, Keras 3 further up

        @wraps(getattr(base, method))
        def hooked(model: Any, /, *args: Any, **kwargs: Any) -> Any:
            trained = None if self._calls.depth else self._notice(model, method)
            call = partial(own, model) if own else getattr(super(base, model), method)
            if own and trained and method == "fit":  # the adapter's hook lies outside this one
                from layerclock._frameworks.keras.lifecycle_hooks import follow_fit

                call = partial(follow_fit, own, model)
            self._calls.depth += 1
            try:
                return call(*args, **kwargs)
            finally:
                self._calls.depth -= 1
                if trained and method == "fit":  # a search may drop its models one by one
                    self._update(trained, complain=False)

        setattr(base, method, hooked)

    def _notice(self, model: Any, method: str) -> _Trained | None:
        trained = next((each for each in reversed(self._trained) if each.model() is model), None)
        try:
            adapter = adapter_for(model)
            from layerclock._frameworks.tensorflow import private_tf, session

            if session.trials or (method == "__call__" and not private_tf.tape_is_active()):
                return None
            if trained is None:
                self._trained.append(trained := _Trained(weakref.ref(model)))
                if id(model) not in session.sessions:  # else the script has its own settings
                    adapter.instrument(model, self._selection)
            trained.kept = model if method != "fit" else None
        except Exception as error:
            log.warning("layerclock: %r is not timed. %s", model.name, error)
        return trained

    def _update(self, trained: _Trained, complain: bool) -> None:
        try:
            if (model := trained.model()) is not None:
                trained.profile = adapter_for(model).report(model, None)
        except LayerclockError as error:
            if complain and trained.profile is None:
                log.warning("layerclock: %s", error)
