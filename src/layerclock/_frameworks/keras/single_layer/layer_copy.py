"""A new layer like the user's, so that theirs is never built or changed."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from layerclock._errors import LayerclockError, gist
from layerclock._frameworks.keras.library import libraries


def remade(layer: Any, changes: Mapping[str, Any], keep_dtype: bool) -> Any:
    """An unbuilt copy, with some constructor arguments changed."""
    if libraries.of(layer) is None:
        if changes:
            raise TypeError(f"A {type(layer).__name__} has no config to change. Pass a factory.")
        return copy.deepcopy(layer)
    try:
        same = _from_config(layer, _unbuilt(layer.get_config(), keep_dtype))
    except Exception as error:
        raise LayerclockError(
            f"{layer.name!r} cannot be copied from its config, and is not to be changed. Build it "
            f"for this input first, or give it a get_config method. Keras says: {gist(error)}"
        ) from error
    return _from_config(layer, {**same.get_config(), **changes}) if changes else same


def check_arguments(layer: Any, names: list[str]) -> None:
    """A misspelt argument would fail every point of a sweep."""
    known = {*inspect.signature(type(layer)).parameters} - {"args", "kwargs"}
    config = layer.get_config() if hasattr(layer, "get_config") else {}
    if unknown := [name for name in names if name not in known and name not in config]:
        raise TypeError(
            f"{type(layer).__name__} has no argument {unknown[0]!r}. It has "
            f"{', '.join(sorted(known)) or 'none'}."
        )


def _from_config(layer: Any, config: dict[str, Any]) -> Any:
    library = libraries.of(layer)
    assert library is not None
    classes = {type(each).__name__: type(each) for each in library.with_sublayers(layer)}
    try:
        with library.module.utils.custom_object_scope(classes):
            return type(layer).from_config(config)
    except TypeError as error:  # Keras buries the constructor's message under the whole config
        raise (error.__context__ or error) from None


def _unbuilt(config: Any, keep_dtype: bool) -> Any:
    """Without what fixes a layer's input. Without its dtype, a layer takes the global policy."""
    if isinstance(config, list):
        return [_unbuilt(each, keep_dtype) for each in config]
    if not isinstance(config, dict):
        return config
    dropped = {"build_config", "build_input_shape"}
    if "trainable" in config:  # a layer, and not an input
        dropped |= {"batch_input_shape"} if keep_dtype else {"batch_input_shape", "dtype"}
    is_stack = isinstance(config.get("layers"), list) and "input_layers" not in config
    if is_stack:  # a functional model cannot do without its inputs
        stack = [each for each in config["layers"] if not _is_input(each)]
        config = {**config, "layers": stack}
    return {k: _unbuilt(v, keep_dtype) for k, v in config.items() if k not in dropped}


def _is_input(config: Any) -> bool:
    return isinstance(config, dict) and config.get("class_name") == "InputLayer"


@contextmanager
def using_policy(layer: Any, policy: str | None) -> Iterator[None]:
    """Layers that `layer` makes, now or as it is built, compute in this dtype."""
    if policy is None or (library := libraries.of(layer)) is None:
        yield
        return
    settings = library.module.mixed_precision
    earlier = settings.global_policy()
    try:
        settings.set_global_policy(policy)
        yield
    finally:
        settings.set_global_policy(earlier)
