"""Make a module again with other arguments. Stock modules keep theirs as attributes."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from layerclock._errors import LayerclockError, UnknownNameError, suggest

_MISSING = object()


class Constructors(NamedTuple):
    """Those of one library's modules."""

    is_ignored: Callable[[str], bool]  # an argument that is not read back from a module
    is_module: Callable[[Any], bool]
    is_weight: Callable[[Any], bool]

    def parameters(self, layer: Any) -> dict[str, inspect.Parameter]:
        _, *parameters = inspect.signature(type(layer).__init__).parameters.values()
        named = (x for x in parameters if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD))
        return {each.name: each for each in named if not self.is_ignored(each.name)}

    def check(self, layer: Any, names: list[str]) -> None:
        known = list(self.parameters(layer)) if names else []
        for name in (each for each in names if each not in known):
            kind = type(layer).__name__
            raise UnknownNameError(f"{kind} takes no {name!r}. {suggest(name, known)}")
        if names:
            self.arguments(layer, dict.fromkeys(names))

    def arguments(self, layer: Any, changes: Mapping[str, Any]) -> dict[str, Any]:
        arguments = dict(changes)
        for name, parameter in self.parameters(layer).items():
            if name in changes or name.startswith("_"):
                continue
            value = getattr(layer, name, _MISSING)
            if isinstance(parameter.default, bool) and (value is None or self.is_weight(value)):
                value = value is not None  # as `bias` is kept
            if value is _MISSING or self.is_module(value):
                raise LayerclockError(
                    f"{type(layer).__name__} does not keep its argument {name!r}, so it cannot be "
                    "made again. Pass its class, or a function that makes it, with all arguments."
                )
            arguments[name] = value
        return arguments
