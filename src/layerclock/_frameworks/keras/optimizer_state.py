"""Whose the variables of a Keras optimizer are. No value is read, so any backend will do."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any


def owners(
    optimizer: Any, variables: Sequence[Any], weights: Sequence[Any]
) -> Iterator[tuple[Any, Any]]:
    """Each of its variables, after the weight that it is kept for, or None.

    Optimizers keep lists that run alongside their `weights`, or dicts by a weight's path. Failing
    that, a variable is named after its weight.
    """
    paths = {getattr(weight, "path", None): weight for weight in weights}
    found: dict[int, Any] = {}
    for held in vars(optimizer).values():
        if isinstance(held, Mapping):
            found |= {id(variable): paths[key] for key, variable in held.items() if key in paths}
        elif isinstance(held, list) and len(held) == len(weights) and not _same(held, variables):
            found |= {id(variable): weight for variable, weight in zip(held, weights, strict=True)}
    names = {path.replace("/", "_"): weight for path, weight in paths.items() if path}
    for variable in variables:
        owner = found.get(id(variable))
        yield _namesake(str(variable.name), names) if owner is None else owner, variable


def _same(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return list(map(id, first)) == list(map(id, second))


def _namesake(name: str, weights: Mapping[str, Any]) -> Any:
    while name and name not in weights:
        name = name.rpartition("_")[0]
    return weights.get(name)
