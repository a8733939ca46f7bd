"""Which layers and steps the user asked to time."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from layerclock._errors import suggest


def positive_or_none(name: str, value: Any) -> int | None:
    """Check an argument that is a count of at least 1, or None for no limit."""
    return None if value is None else positive(name, value, "Pass None for no limit.")


def positive(name: str, value: Any, remedy: str) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be a whole number, not {value!r}. {remedy}")
    if value < 1:
        raise ValueError(f"{name} must be 1 or more, not {value}. {remedy}")
    return operator.index(value)


def window_or_none(steps: Any) -> tuple[int, int] | None:
    """Check a (start, stop) range of steps."""
    if steps is None:
        return None
    try:
        start, stop = map(operator.index, steps)
    except (TypeError, ValueError):
        raise TypeError(f"steps must be (start, stop), such as (10, 30), not {steps!r}.") from None
    if not 0 <= start < stop:
        raise ValueError(f"steps=({start}, {stop}) holds no step. It needs 0 <= start < stop.")
    return start, stop


def _matches(path: str, pattern: str) -> bool:
    """A path may itself hold "[" or "*". PyTorch spells it with dots."""
    return any(x == pattern or fnmatchcase(x, pattern) for x in (path, path.replace("/", ".")))


@dataclass(frozen=True)
class Selection:
    depth: int | None = None
    patterns: tuple[str, ...] = ()
    every: int = 1
    fused: bool | None = None
    costs: bool = False

    @classmethod
    def parse(
        cls,
        every: int,
        depth: int | None,
        only: str | Iterable[str] | None,
        fused: bool | None = None,
        costs: bool = False,
    ) -> Selection:
        """Check the arguments of `instrument`."""
        every, depth = (
            positive("every", every, "Pass 1 to time every step."),
            positive_or_none("depth", depth),
        )
        if fused is not None and not isinstance(fused, bool):
            raise TypeError(f"fused must be True, False or None, not {fused!r}.")
        if not isinstance(costs, bool):
            raise TypeError(f"costs must be True or False, not {costs!r}.")
        if only is None:
            return cls(depth, every=every, fused=fused, costs=costs)
        several = isinstance(only, Iterable) and not isinstance(only, str)
        patterns: tuple[Any, ...] = tuple(only) if several else (only,)
        if not all(isinstance(pattern, str) for pattern in patterns):
            raise TypeError(
                f"only takes patterns of layer paths, such as 'block_1/*', not {only!r}. "
                "For a layer object, pass its name."
            )
        if not patterns:
            raise ValueError("only is empty, so nothing would be timed. Pass None for all layers.")
        return cls(depth, patterns, every, fused, costs)

    def includes(self, path: str, depth: int) -> bool:
        return self._reaches(depth) and (
            not self.patterns or any(_matches(path, pattern) for pattern in self.patterns)
        )

    def complaints(self, depths: Mapping[str, int]) -> list[str]:
        """A message for each pattern that selects none of these paths."""
        messages, paths = [], list(depths)
        for pattern in self.patterns:
            matched = [path for path in paths if _matches(path, pattern)]
            if not matched:
                messages.append(
                    f"only={pattern!r} matches no layer path. {suggest(pattern, paths)}"
                )
            elif not any(self._reaches(depths[path]) for path in matched):
                messages.append(
                    f"only={pattern!r} matches only layers below depth={self.depth}, such as "
                    f"{matched[0]!r}. Raise depth or leave it out."
                )
        return messages

    def _reaches(self, depth: int) -> bool:
        return self.depth is None or depth <= self.depth
