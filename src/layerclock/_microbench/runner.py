"""What `time_layer` and `sweep` need of a framework."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack
from typing import Any, Protocol

from layerclock._microbench.settings import Settings
from layerclock._model.profile import Profile, Row


class Bench(Protocol):
    """A layer that has been compiled and has run once."""

    bytes: int

    def step(self) -> None: ...
    def reset(self) -> None: ...
    def row(self) -> Row: ...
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

    def map_shapes(self, function: Callable[..., Any], given: Any, /) -> Any: ...
    def random_values(self, shape: tuple[int, ...], dtype: str, layer: Any, /) -> Any: ...
    def restoring_random_state(self) -> AbstractContextManager[None]: ...
