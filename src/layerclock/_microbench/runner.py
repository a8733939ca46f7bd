"""What `time_layer` and `sweep` need of a framework, and the settings that they hand it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from typing import Any, Protocol

from layerclock._model.profile import Profile
from layerclock._model.records import Execution


@dataclass(frozen=True)
class Settings:
    """How a layer is to be run, as opposed to what it is made of."""

    input_shape: Any
    execution: Execution | None  # None is the framework's usual one
    training: bool
    dtype: Any
    input_gradient: bool


def ballast_bytes(input_bytes: int) -> int:
    """How much to read before each pass, which pushes a layer's tensors out of the caches.

    In a model, other layers do that. Larger tensors have larger neighbours.
    """
    return min(64 * input_bytes, 2**25)


class Bench(Protocol):
    """A layer that has been compiled and has run once."""

    bytes: int

    def step(self) -> None: ...
    def reset(self) -> None: ...
    def profile(self) -> Profile: ...


class LayerRunner(Protocol):
    def bench(
        self, undo: ExitStack, layer: Any, changes: Mapping[str, Any], settings: Settings, /
    ) -> Bench:
        """Closing `undo` frees it, and leaves `layer` as it was."""

    def check_arguments(self, layer: Any, names: list[str], /) -> None:
        """Raise if the layer cannot be made again with other values for these."""

    def usual_shape(self, layer: Any, /) -> Any:
        """That of the layer's input in its model."""

    def is_channels_first(self, layer: Any, /) -> bool: ...
    def map_shapes(self, function: Callable[..., Any], given: Any, /) -> Any: ...
    def random_values(self, shape: tuple[int, ...], dtype: str, layer: Any, /) -> Any: ...
    def restoring_random_state(self) -> AbstractContextManager[None]: ...
