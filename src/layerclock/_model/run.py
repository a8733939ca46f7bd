"""A run as a whole: where its wall time went, and how its steps changed on the way."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, TypeAlias, get_args

from layerclock._model.records import Phase, Shape

Part: TypeAlias = Literal[
    "steady",  # timed steps, without what stalls added to them
    "untimed",  # steps that `every` left out, or whose records were lost
    "stalls",
    "compiling",  # warm-up steps
    "validation",
    "callbacks",
    "gc",
    "between",
    "layerclock",  # reading the records, and saving
]
PARTS: tuple[Part, ...] = get_args(Part)

# The paths of a shift or a stall that lies in no row and no phase.
OUTSIDE_STEP: dict[Part, str] = {
    "between": "between steps",
    "callbacks": "callbacks",
    "gc": "garbage collection",
}
WHOLE_STEP = "step"


@dataclass(frozen=True)
class Shift:
    """A lasting change in a row's pass or in a phase, from `before` to `after` seconds a step.

    `step` counts all steps of the mode from 0, be they warm-up, timed or left out by `every`.
    """

    path: str
    phase: Phase
    step: int
    before: float
    after: float


@dataclass(frozen=True)
class Stall:
    """A step that took `seconds` longer than its neighbours, most of that in `path`."""

    path: str
    phase: Phase
    step: int
    seconds: float


@dataclass(frozen=True)
class Stalled:
    """All the stalls with one cause."""

    path: str
    phase: Phase
    count: int
    seconds: float
    period: int | None  # in steps, if they come regularly


@dataclass(frozen=True)
class Spent:
    part: Part
    seconds: float
    longest: float  # at one time
    count: int  # of such times


@dataclass(frozen=True)
class StepKind:
    """Steps that do much the same work."""

    batch_shape: Shape | None  # the most common
    has_optimizer: bool
    frozen: int  # rows with a forward pass and no backward pass
    first_step: int
    count: int
    seconds: float
    median: float
    path: str  # of what takes the most time in them
    phase: Phase
    is_warm_up: bool


@dataclass(frozen=True)
class Curve:
    """Mean seconds a step in a phase, or in a part outside the step, over the run."""

    name: str
    seconds: tuple[float, ...]


@dataclass(frozen=True)
class Machine:
    """How fast and how busy the machine was during the run. None where that was not seen."""

    processor: str
    probe: float  # seconds for a fixed piece of arithmetic
    cpu: float | None  # cores that this process used
    waiting: float | None  # its threads that were ready to run, and had no core
    others: float | None  # cores that other processes used


@dataclass(frozen=True)
class Run:
    parts: tuple[Spent, ...]  # they add up to the run
    steps: int  # of all sorts
    warm_up_steps: int
    batch_size: float | None  # the mean
    compilations: int
    kinds: tuple[StepKind, ...]
    stalled: tuple[Stalled, ...]  # longest first
    curve_steps: tuple[int, ...]  # where each point of a curve starts
    curves: tuple[Curve, ...]
    machine: Machine | None

    @property
    def seconds(self) -> float:
        return sum(each.seconds for each in self.parts)

    def spent(self, part: Part) -> Spent:
        return next((each for each in self.parts if each.part == part), Spent(part, 0.0, 0.0, 0))
