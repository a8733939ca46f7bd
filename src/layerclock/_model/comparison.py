"""The immutable result of comparing two profiles."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

from layerclock._errors import UnknownNameError, suggest
from layerclock._model.display import Displayable

Verdict: TypeAlias = Literal["slower", "faster", "noise"]


@dataclass(frozen=True)
class Change:
    """A step, a phase, a layer or a part of the run, in seconds a step. None if it did not run.

    The times are medians, but means for a part of the run. They are per sample if the batch size
    differs.
    """

    name: str
    before: float | None
    after: float | None
    verdict: Verdict
    forward: Change | None = None  # a layer's passes
    backward: Change | None = None
    _depth: int = field(default=0, repr=False)
    _is_undecided: bool = field(default=False, repr=False)  # beyond noise, but for the machine
    _is_slight: bool = field(default=False, repr=False)  # too little time to count, whatever else
    _paths: tuple[str, ...] = field(default=(), repr=False)  # of the layers that it adds up

    @property
    def change(self) -> float | None:
        """0.25 if it takes a quarter longer. None if it did not run before."""
        return (self.after or 0.0) / self.before - 1 if self.before else None

    @property
    def _seconds(self) -> float:
        return (self.after or 0.0) - (self.before or 0.0)

    @property
    def within_noise(self) -> bool:
        return self.verdict == "noise"


class CostFigures(NamedTuple):
    """Of one step. None is not known."""

    flops: int | None
    efficiency: float | None
    memory: int


class CostChange(NamedTuple):
    name: str
    before: CostFigures
    after: CostFigures


@dataclass(frozen=True, repr=False, eq=False)
class Comparison(Displayable):
    """Print it, or look a layer up by its path or name."""

    step: Change
    phases: Mapping[str, Change]
    layers: tuple[Change, ...]  # those that both profiles have
    added: tuple[str, ...]
    removed: tuple[str, ...]
    warnings: tuple[str, ...]
    _is_conclusive: bool
    parts: Mapping[str, Change] = field(default_factory=dict)  # of the run's wall time
    _updates: tuple[Change, ...] = ()  # the layers that account for a change of the optimizer
    _costs: tuple[CostChange, ...] = ()
    _is_compiled: bool = True  # on either side
    _per_sample: bool = False
    _steps_are_alike: bool = True
    _runs: tuple[int, int] = (1, 1)
    _machine_differs: bool = False
    _hidden: float = 0.0  # the most that a worse machine before may hide of the step's change
    _groups: tuple[Change, ...] = ()  # a large model's layers, with repeated blocks added up

    def regressions(self, above: float = 0.0) -> list[Change]:
        """All that is slower beyond noise, by more than this fraction."""
        return [each for each in self._above(above) if each.verdict == "slower"]

    def _may_hide(self, fraction: float) -> bool:
        """Whether a change in the machine leaves a regression of that size open."""
        undecided = any(each._is_undecided for each in self._above(fraction))
        return self._machine_differs and (undecided or self._hidden > fraction)

    def _above(self, fraction: float) -> list[Change]:
        changes = (self.step, *self.phases.values(), *self._named, *self.parts.values())
        return [x for x in changes if x._seconds > 0 and (x.change is None or x.change > fraction)]

    @property
    def _named(self) -> list[Change]:
        return [*self.layers, *(each for each in self._groups if len(each._paths) > 1)]

    def __getitem__(self, key: str) -> Change:
        found = [each for each in self._named if each.name == key]
        found = found or [each for each in self.layers if each.name.endswith(f"/{key}")]
        found = found or [each for each in self.layers if each.name.replace("/", ".") == key]
        if len(found) != 1:
            nearest = suggest(str(key), [each.name for each in self.layers])
            raise UnknownNameError(f"{key!r} does not name one layer of both profiles. {nearest}")
        return found[0]

    def __rich__(self) -> Any:
        from layerclock._export.tables.changes import Changes

        return Changes(self)
