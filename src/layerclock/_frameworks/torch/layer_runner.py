"""The `LayerRunner` of PyTorch, which takes both modules and Keras layers."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack
from typing import Any

from layerclock._frameworks.keras.library import libraries
from layerclock._frameworks.torch import layer_bench
from layerclock._frameworks.torch.keras import layer_bench as keras_bench
from layerclock._microbench.runner import Bench, LayerRunner, Settings

_MODULES, _KERAS = layer_bench.Runner(), keras_bench.Runner()


def _runner_of(layer: Any) -> LayerRunner:
    return _KERAS if libraries.of(layer) else _MODULES


class Runner:
    def bench(
        self, undo: ExitStack, layer: Any, changes: Mapping[str, Any], settings: Settings
    ) -> Bench:
        return _runner_of(layer).bench(undo, layer, changes, settings)

    def check_arguments(self, layer: Any, names: list[str]) -> None:
        _runner_of(layer).check_arguments(layer, names)

    def usual_shape(self, layer: Any) -> Any:
        return _runner_of(layer).usual_shape(layer)

    def is_channels_first(self, layer: Any) -> bool:
        return _runner_of(layer).is_channels_first(layer)

    def random_values(self, shape: tuple[int, ...], dtype: str, layer: Any) -> Any:
        return _runner_of(layer).random_values(shape, dtype, layer)

    def map_shapes(self, function: Callable[..., Any], given: Any) -> Any:
        return _MODULES.map_shapes(function, given)

    def restoring_random_state(self) -> AbstractContextManager[None]:
        """A factory may make either kind, and that of Keras includes PyTorch's."""
        return _KERAS.restoring_random_state()
