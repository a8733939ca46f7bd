"""Get a Keras layer and its input ready to run alone. The backend runs the passes."""

from __future__ import annotations

import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from typing import Any

import numpy as np

from layerclock._errors import LayerclockError
from layerclock._frameworks.keras import anatomy, restore_state
from layerclock._frameworks.keras.single_layer import layer_copy, layer_inputs
from layerclock._microbench.runner import Bench, Settings
from layerclock._model.records import Execution


class KerasRunner(ABC):
    """A `LayerRunner`. A backend sets `executions` and writes `start`."""

    executions: tuple[Execution, ...]  # the usual one first
    misfits: tuple[type[Exception], ...] = (ValueError,)  # raised if weights do not fit an input

    @abstractmethod
    def start(self, undo: ExitStack, layer: Any, inputs: Any, settings: Settings) -> Bench:
        """Run one step of `layer`, which may be unbuilt. `settings.execution` is filled in.

        `layer_inputs.as_arguments` and `training_flag` say how to call it. Closing `undo` frees the
        bench and leaves the layer as it was, for which there is `restore_state.VariableBackup`.
        """

    def as_tensor(self, values: Any, dtype: str | None = None) -> Any:
        return importlib.import_module("keras").ops.convert_to_tensor(values, dtype)

    def is_shape(self, value: Any) -> bool:
        return layer_inputs.is_shape(value)

    def is_built(self, layer: Any) -> bool:
        return anatomy.is_built(layer)

    def dtype_name(self, dtype: Any) -> str:
        """Raise `TypeError` or `ValueError` if it is none."""
        return str(importlib.import_module("keras").backend.standardize_dtype(dtype))

    def restoring_random_state(self) -> AbstractContextManager[None]:
        return restore_state.restoring_random_state()

    def bench(
        self, undo: ExitStack, layer: Any, changes: Mapping[str, Any], settings: Settings
    ) -> Bench:
        self.check_execution(settings)
        settings = replace(settings, execution=settings.execution or self.executions[0])
        dtype = settings.dtype and self._dtype_or_policy(settings.dtype)
        is_policy = dtype is not None and "float" in dtype
        policy = dtype if is_policy and hasattr(layer, "dtype_policy") else None
        keeps_dtype = policy is None or policy == layer.dtype_policy.name

        def start(made: Any) -> Bench:
            own = (None if policy else dtype) or self.dtype_name(layer_inputs.usual_dtype(made))
            inputs = self._generated(settings.input_shape, made, own)
            with ExitStack() as attempt:
                bench = self.start(attempt, made, inputs, settings)
                undo.enter_context(attempt.pop_all())
            return bench

        undo.enter_context(self.restoring_random_state())
        if self.is_built(layer) and keeps_dtype and not changes:
            try:  # the layer itself is the most faithful, if its weights fit this input
                return start(layer)
            except self.misfits as error:
                try:
                    layer_copy.remade(layer, {}, keep_dtype=True)
                except LayerclockError:
                    raise error from None
        with layer_copy.using_policy(layer, None if keeps_dtype else policy):
            return start(layer_copy.remade(layer, changes, keeps_dtype))

    def check_execution(self, settings: Settings) -> None:
        if settings.execution not in (None, *self.executions):
            known = " or ".join(map(repr, self.executions))
            raise ValueError(f"execution must be {known}, not {settings.execution!r}.")

    def check_arguments(self, layer: Any, names: list[str]) -> None:
        layer_copy.check_arguments(layer, names)

    def usual_shape(self, layer: Any) -> Any:
        return layer_inputs.usual_shape(layer)

    def is_channels_first(self, layer: Any) -> bool:
        return getattr(layer, "data_format", None) == "channels_first"

    def map_shapes(self, function: Callable[..., Any], given: Any) -> Any:
        """Apply `function` to each shape in a structure of shapes and example tensors."""
        if self.is_shape(given):
            return function(tuple(given))
        if isinstance(given, Mapping):
            return {key: self.map_shapes(function, value) for key, value in given.items()}
        if isinstance(given, list | tuple):
            return [self.map_shapes(function, value) for value in given]
        if self.is_example(given) and not hasattr(given, "_keras_history"):
            return self.example(given)
        raise TypeError(
            f"input_shape takes a shape such as (32, 28, 28, 3), a tensor, or a list or dict of "
            f"those, not {given!r}."
        )

    def is_example(self, value: Any) -> bool:
        return hasattr(value, "__array__") and len(getattr(value, "shape", ())) > 0

    def example(self, value: Any) -> Any:
        """As `fit` would hand it to a model."""
        is_double = getattr(value, "dtype", None) is np.dtype("float64")
        return self.as_tensor(value, "float32" if is_double else None)

    def random_values(self, shape: tuple[int, ...], dtype: str, layer: Any) -> Any:
        return self.as_tensor(layer_inputs.random_array(shape, dtype, layer), dtype)

    def _generated(self, given: Any, layer: Any, dtype: str) -> Any:
        def values(shape: tuple[Any, ...]) -> Any:
            if not shape or any(size is None or size < 1 for size in shape):
                raise ValueError(
                    f"input_shape is {shape}. Give every size as 1 or more, the batch size "
                    "included."
                )
            return self.random_values(shape, dtype, layer)

        return self.map_shapes(values, given)

    def _dtype_or_policy(self, dtype: Any) -> str:
        name = dtype if isinstance(dtype, str) else getattr(dtype, "name", None)
        if name in ("mixed_float16", "mixed_bfloat16"):
            return str(name)
        try:
            return self.dtype_name(name or dtype)
        except (TypeError, ValueError):
            raise ValueError(
                f"{dtype!r} is no dtype. Use one such as 'float16', 'mixed_bfloat16' or 'int32'."
            ) from None
