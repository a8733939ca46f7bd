"""Which points a sweep has."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from layerclock._microbench.runner import Settings
from layerclock._runtime.selection import positive

_SETTINGS = [field.name for field in fields(Settings)]
_SIZES = ("batch_size", "input_channels")
_DEFAULT_BATCH = 32


@dataclass(frozen=True)
class Grid:
    """A list, a range or an array is an axis. Any other value is the same at every point."""

    axes: Mapping[str, list[Any]]
    fixed: Mapping[str, Any]

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Grid:
        axes = {name: _listed(values) for name, values in given.items() if _is_axis(name, values)}
        if empty := [name for name, values in axes.items() if not values]:
            raise ValueError(f"{empty[0]} is an empty list, so the sweep has no point.")
        if not axes:
            raise ValueError("Nothing varies. Give some argument as a list: filters=[16, 32, 64].")
        return cls(axes, {name: value for name, value in given.items() if name not in axes})

    @property
    def arguments(self) -> list[str]:
        """The names of those that go to the layer's constructor."""
        return [name for name in (*self.axes, *self.fixed) if name not in (*_SETTINGS, *_SIZES)]

    def points(self) -> list[dict[str, Any]]:
        every = itertools.product(*self.axes.values())
        return [dict(zip(self.axes, values, strict=True)) for values in every]

    def arguments_at(self, point: Mapping[str, Any]) -> dict[str, Any]:
        return {name: {**self.fixed, **point}[name] for name in self.arguments}

    def settings_at(
        self, point: Mapping[str, Any], map_shapes: Callable[..., Any], channels_first: bool
    ) -> Settings:
        values = {**self.fixed, **point}
        batch, channels = (
            None if values[name] is None else positive(name, values[name], "") for name in _SIZES
        )

        def resized(shape: tuple[Any, ...]) -> tuple[Any, ...]:
            sizes = [batch or shape[0] or _DEFAULT_BATCH, *shape[1:]] if shape else []
            if channels and len(sizes) > 1:
                sizes[1 if channels_first else -1] = channels
            return tuple(sizes)

        values["input_shape"] = map_shapes(resized, values["input_shape"])
        return Settings(**{name: values[name] for name in _SETTINGS})


def _is_axis(name: str, value: Any) -> bool:
    if name == "input_shape":  # a list of sizes is one shape, and an array is an example
        return isinstance(value, list) and not any(map(_is_size, value))
    return isinstance(value, list | range | np.ndarray)


def _is_size(value: Any) -> bool:
    return value is None or isinstance(value, int | np.integer)


def _listed(values: Any) -> list[Any]:
    return [each.item() if isinstance(each, np.generic) else each for each in values]
