"""The immutable result of timing a model."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from layerclock._errors import UnknownNameError, suggest
from layerclock._model.display import Displayable
from layerclock._model.lifecycle import Lifecycle
from layerclock._model.records import (
    PHASES,
    Clock,
    Execution,
    Mode,
    OutputShape,
    Phase,
    Shape,
    StepKindName,
)
from layerclock._model.run import Run, Shift, Stall
from layerclock._model.work import Costs, Flops, Memory, Work

if TYPE_CHECKING:
    from layerclock._export.tables.table import Table

CHART_LAYERS = 25


@dataclass(frozen=True)
class Timing:
    """Seconds per step, over the steps in which the thing timed ran.

    `median` and `p95` come from `samples`, a bounded uniform sample. The rest is exact.
    """

    count: int
    total: float
    mean: float
    median: float
    p95: float
    min: float
    max: float
    samples: tuple[float, ...] = field(repr=False)
    # The seconds in all that were not measured, but worked out from kernels that layers share.
    _estimated: float = field(default=0.0, repr=False, metadata={"since": 4})


@dataclass(frozen=True)
class Phases(Mapping[str, Timing | None]):
    """The parts of a step, by attribute or by key. A part that was not observed is None."""

    data: Timing | None
    forward: Timing | None
    loss: Timing | None
    backward: Timing | None
    reduce: Timing | None
    optimizer: Timing | None
    metrics: Timing | None
    other: Timing | None

    def __getitem__(self, phase: str) -> Timing | None:
        if phase not in PHASES:
            raise UnknownNameError(f"{phase!r} is not a phase. The phases are {', '.join(PHASES)}.")
        timing: Timing | None = getattr(self, phase)
        return timing

    def __iter__(self) -> Iterator[str]:
        return iter(PHASES)

    def __len__(self) -> int:
        return len(PHASES)


class Column(NamedTuple):
    """What a figure of a row measures, and how it is shown and saved. Every format reads this."""

    phase: Phase | None = None  # of a `Timing`: its pass, or None for both passes of each step
    own: bool = False  # of a `Timing`: without the row's children
    host: bool = False  # of a `Timing`: on a GPU, the host's time to queue the work
    statistics: tuple[str, ...] = ()  # of a `Timing`: those that a sheet has
    heading: str | None = None  # makes it a count. A `Profile` may have the total, by that name.


def _column(*args: Any, since: int = 1, **kwargs: Any) -> dict[str, Any]:
    """`since` is the version of the saved format that added a field, here and in `Profile`."""
    return {"column": Column(*args, **kwargs), "since": since}


_ALL, _MEDIAN = ("median", "mean", "p95", "min", "max"), ("median",)


@dataclass(frozen=True)
class Row:
    """One layer or region. A pass that did not run is None, and `note` says why."""

    name: str
    path: str
    type: str
    depth: int
    params: int
    output_shape: OutputShape
    calls: float
    forward: Timing | None = field(metadata=_column("forward", statistics=_ALL))
    backward: Timing | None = field(metadata=_column("backward", statistics=_ALL))
    forward_self: Timing | None = field(metadata=_column("forward", own=True, statistics=_MEDIAN))
    backward_self: Timing | None = field(metadata=_column("backward", own=True, statistics=_MEDIAN))
    forward_host: Timing | None = field(metadata=_column("forward", host=True, statistics=_MEDIAN))
    backward_host: Timing | None = field(
        metadata=_column("backward", host=True, statistics=_MEDIAN)
    )
    clock: Clock
    note: str | None
    _both: Timing | None = field(repr=False, metadata=_column())
    _both_self: Timing | None = field(repr=False, metadata=_column(own=True))
    _both_host: Timing | None = field(repr=False, metadata=_column(host=True))
    _both_self_host: Timing | None = field(repr=False, metadata=_column(own=True, host=True))
    bootstraps: int | None = field(default=None, metadata=_column(heading="Bootstraps", since=2))
    fused_with: tuple[str, ...] = field(default=(), metadata={"since": 4})
    optimizer: Timing | None = field(default=None, metadata=_column("optimizer", since=5))
    _optimizer_self: Timing | None = field(
        default=None, repr=False, metadata=_column("optimizer", own=True, since=5)
    )
    _returns_input: bool = field(default=False, repr=False, metadata={"since": 5})
    # With `costs=True`. The public figures include the row's children, and the others do not.
    forward_flops: Flops | None = field(default=None, metadata={"since": 5})
    backward_flops: Flops | None = field(default=None, metadata={"since": 5})
    param_bytes: int | None = field(default=None, metadata={"since": 5})
    saved_bytes: int | None = field(default=None, metadata={"since": 5})
    efficiency: float | None = field(default=None, metadata={"since": 5})
    _forward_work: Work | None = field(default=None, repr=False, metadata={"since": 5})
    _backward_work: Work | None = field(default=None, repr=False, metadata={"since": 5})
    _memory: Memory | None = field(default=None, repr=False, metadata={"since": 5})

    def __str__(self) -> str:
        from layerclock._export.tables.prose import row_sentence

        return row_sentence(self)


COLUMNS: dict[str, Column] = {
    f.name: f.metadata["column"] for f in fields(Row) if "column" in f.metadata
}


@dataclass(frozen=True)
class Event:
    """A span of one step: a layer's pass, or with an empty path, a phase.

    `start` and `end` are seconds on the steady clock, to which a GPU's times are shifted.
    `step` counts the timed steps from 0.
    """

    step: int
    path: str
    phase: Phase
    start: float
    end: float
    device: str


@dataclass(frozen=True, repr=False, eq=False)
class Profile(Displayable):
    """Where the steps of one mode went. Print it, or look a layer up by path or name."""

    model: str
    mode: Mode
    execution: Execution
    device: str
    clock: Clock  # of the step and its phases
    batch_shape: Shape | None
    step: Timing
    step_host: Timing | None
    phases: Phases
    callbacks: Timing | None
    layers: tuple[Row, ...]
    lifecycle: Lifecycle
    events: tuple[Event, ...]
    overhead: float | None  # a timed step over an untimed one
    warmup: int
    dropped: int
    notes: tuple[str, ...]
    _outside: Mapping[str | None, Timing]  # what no row holds, by phase; None is both passes
    _outside_host: Mapping[str | None, Timing]
    _lead: Timing | None  # of the host over the GPU
    _epoch_callbacks: Timing | None
    _every: int
    _overhead_laps: int
    _warmup_seconds: float
    _only_warmup: bool
    _steps_are_calls: bool
    _worker: int | None = None
    _replicas: tuple[Profile, ...] = ()
    bootstraps: int | None = field(default=None, metadata={"since": 2})  # in an encrypted run
    shifts: tuple[Shift, ...] = field(default=(), metadata={"since": 3})  # largest first
    stalls: tuple[Stall, ...] = field(default=(), metadata={"since": 3})  # longest first
    _run: Run | None = field(default=None, metadata={"since": 3})
    _steps_are_loops: bool = field(default=False, metadata={"since": 3})
    fused: bool = field(default=False, metadata={"since": 4})  # timed as the compiler fused it
    _unowned: Timing | None = field(default=None, metadata={"since": 4})  # part of "other"
    _costs: Costs | None = field(default=None, metadata={"since": 5})

    @property
    def step_kind(self) -> StepKindName:
        """What a step is.

        "call" is a call of the model with its backward pass. "loop" is all of a PyTorch loop from
        fetching a batch to the optimizer. "block" is `layerclock.step()` or a trainer's own step.
        """
        return "call" if self._steps_are_calls else "loop" if self._steps_are_loops else "block"

    @property
    def replicas(self) -> tuple[Profile, ...]:
        """A profile for each replica. With several, this profile is that of the slowest."""
        return self._replicas or (self,)

    def __getitem__(self, key: str) -> Row:
        if not isinstance(key, str):
            raise TypeError(
                f"Look a layer up by its path or name, not by {key!r}. "
                "For a position, use profile.layers[i]."
            )
        rows = self._index.get(key, [])
        if len(rows) > 1:
            paths = ", ".join(repr(row.path) for row in rows)
            raise UnknownNameError(f"Several layers are named {key!r}. Use a path: {paths}.")
        if not rows:
            nearest = suggest(key, [row.path for row in self.layers])
            raise UnknownNameError(f"No layer in this profile is named {key!r}. {nearest}")
        return rows[0]

    def __contains__(self, key: object) -> bool:
        return isinstance(key, str) and key in self._index

    def __iter__(self) -> Iterator[Row]:
        return iter(self.layers)

    def table(
        self,
        *,
        sort: Literal["total", "forward", "backward"] | None = None,
        top: int | None = None,
        depth: int | None = None,
        by_type: bool = False,
        group: bool = False,
    ) -> Table:
        """A table to print, or to show in a notebook. With no arguments, the whole tree.

        Args:
            sort: Rank layers by their own time in both passes or in one, slowest first.
            top: Show this many of the slowest layers, and one line for the others.
            depth: Fold deeper layers into their parents.
            by_type: Show one line for each type of layer, with its layers' own time.
            group: Add repeated blocks up, as `blocks/*/mlp ×12`, and fold away the layers that do
                nothing. Printing a large model's profile does this.
        """
        from layerclock._export.tables.table import Table, View

        return Table(self, View.parse(sort, top, depth, by_type, group))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a file in the format that its suffix names. If that fails, an old file stays.

        The suffixes are .json, which `layerclock.load` reads, .html, .png, .svg, .trace.json, .prof
        and .csv.
        """
        from layerclock._export.saving import save

        save(self, path)

    def plot(self, *, top: int | None = CHART_LAYERS, ax: Any = None) -> Any:
        """Draw the `top` slowest layers as bars, and the run over time. Return the figure.

        With `ax`, draw only the bars, on those axes.
        """
        from layerclock._export.charts.chart import chart_of

        return chart_of(self, top).plot(ax)

    def scalars(self) -> dict[str, float]:
        """The main figures in one flat dict, for TensorBoard, W&B or MLflow. Times are seconds."""
        from layerclock._export.scalars import scalars_of

        return scalars_of(self)

    def to_dataframe(self) -> Any:
        """A pandas DataFrame with a row for each layer, in seconds."""
        from layerclock._export.sheet import sheet_of

        return sheet_of(self).to_dataframe()

    def __rich__(self) -> Table:
        from layerclock._export.tables.table import Table

        return Table(self, None)

    @cached_property
    def _index(self) -> dict[str, list[Row]]:
        index: dict[str, list[Row]] = {}
        for row in self.layers:
            index.setdefault(row.name, []).append(row)
        dotted = {row.path.replace("/", "."): [row] for row in self.layers}  # as PyTorch has them
        return dotted | index | {row.path: [row] for row in self.layers}
