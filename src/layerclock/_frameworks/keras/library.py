"""What layerclock needs of a Keras library. There are two: Keras 3, and the legacy `tf_keras`."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from numbers import Number
from typing import Any, Protocol

from layerclock._frameworks.patching import Function, defining_class, patch
from layerclock._frameworks.versions import keras_backend, keras_complaint
from layerclock._model.records import Phase


def leaves_of(value: Any) -> Iterator[Any]:
    """What lies in the lists, tuples, sets and dicts in which a layer may keep its parts."""
    if not isinstance(value, Mapping | list | tuple | set):
        yield value
        return
    items = value.values() if isinstance(value, Mapping) else value
    is_data = len(items) > 64 and isinstance(next(iter(items)), str | Number)  # as a vocabulary
    for each in () if is_data else items:
        yield from leaves_of(each)


class KerasLibrary(Protocol):
    module: Any
    node_type: type  # of whatever can have a row

    # Hooks

    def patch(self, undo: ExitStack, owner: Any, name: str, hook: Function) -> None:
        """For a method that runs within a step, where the backend's compiler may meet it."""
        patch(undo, owner, name, hook)

    def hook_layer_calls(self, undo: ExitStack, hook: Function) -> None:
        """`hook(original, layer, ...)` calls a layer, or an operation of a functional model."""

    def phase_methods(self) -> dict[Phase, list[tuple[type, str]]]:
        """The methods of Keras's own that carry out each phase. Overrides run inside them."""

    @property
    def trainer(self) -> type:
        """The class that defines `fit` and makes the step functions."""
        return self.defining("make_train_function")

    def defining(self, method: str) -> type:
        if (found := defining_class(self.module.Model, method)) is None:
            raise AttributeError(f"{self.module.__name__}.Model has no {method}")
        return found

    def definitions(self, base: type, *names: str) -> list[tuple[type, str]]:
        """Where the library's own subclasses of `base` define these methods."""
        classes: list[Any] = [base]
        for each in classes:
            classes += [sub for sub in each.__subclasses__() if sub not in classes]
        own = [each for each in classes if each.__module__.startswith(f"{self.module.__name__}.")]
        return [(each, name) for each in own for name in names if name in vars(each)]

    # Models and layers

    def is_symbolic(self, args: Any, kwargs: Any) -> bool:
        """Whether a call only adds to a functional model."""

    def model_of(self, callbacks: Any) -> Any:
        """That of a `CallbackList`, with no effect on it."""
        return callbacks.model

    def is_validating(self, model: Any) -> bool:
        """Whether an `evaluate` is the one that `fit` runs after an epoch."""

    def steps_per_execution(self, model: Any) -> int: ...

    def samples_seen(self, model: Any) -> float:
        """Since the metrics were last reset, or 0 if the model's steps do not count them."""

    def parts_of(self, layer: Any) -> list[Any]:
        """The layers and operations that `layer` holds directly."""

    def weights_of(self, layer: Any) -> list[Any]: ...

    def optimizer_state(self, holder: Any) -> list[tuple[tuple[Any, ...], Any]]:
        """If it is an optimizer, its variables, each after the keys that its weight may go by."""

    def is_leaf(self, layer: Any) -> bool:
        """These call their children once for each time step, or bypass them."""
        return isinstance(layer, self.module.layers.RNN | self.module.layers.TimeDistributed)

    # Running a layer apart from its training

    def state_of(self, holder: Any) -> list[Any]:
        """The variables of anything of this library's that has some."""

    def global_state(self) -> list[Any]:
        """The holders of the random state that belongs to no layer."""

    def pending_losses(self, layer: Any) -> list[Any]:
        """The lists and sets that `add_loss` fills."""

    def built_input_shapes(self, layer: Any) -> list[Any]:
        """One for each argument. Empty if they are not known."""

    def has_own_train_step(self, model: Any) -> bool:
        stock = self.module.Model.train_step
        return isinstance(model, self.module.Model) and type(model).train_step is not stock

    def with_sublayers(self, layer: Any) -> list[Any]:
        return [
            layer,
            *(each for part in self.parts_of(layer) for each in self.with_sublayers(part)),
        ]


class _Libraries(list[KerasLibrary]):
    """Those that the user has imported, and that can be timed."""

    def refresh(self, backend: str, modules: Mapping[str, str]) -> None:
        """`modules` names, for each library that `backend` supports, the module with `LIBRARY`."""
        for name, module in modules.items():
            loaded = sys.modules.get(name)
            is_new = hasattr(loaded, "Model") and all(each.module is not loaded for each in self)
            if is_new and keras_complaint(loaded) is None and keras_backend(loaded) == backend:
                self.append(importlib.import_module(module).LIBRARY)

    def on(self, backend: str) -> list[KerasLibrary]:
        return [library for library in self if keras_backend(library.module) == backend]

    def of(self, layer: Any) -> KerasLibrary | None:
        for library in self:
            if isinstance(layer, library.node_type):
                return library
        return None

    def steps_per_execution(self, model: Any) -> int:
        return library.steps_per_execution(model) if (library := self.of(model)) else 1


libraries = _Libraries()
