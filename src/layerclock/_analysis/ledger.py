"""Add up the ops of one step, as a framework lists them, into each layer's work and saved tensors.

Only products and convolutions have FLOPs, as in textbooks. Any other op is held against memory.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TypeAlias

from layerclock._model.records import Execution, Mode, Payer, Shape

Pass: TypeAlias = tuple[int | None, bool]  # a row's number or None, and whether it is backward


@dataclass(eq=False, slots=True)
class Tensor:
    """A block of memory. A view is the same one as its base."""

    bytes: int
    is_weight: bool = False


Access: TypeAlias = tuple[Tensor, int]  # with the bytes that one op touches of it


@dataclass
class Tally:
    """Of one pass of one row, without its children."""

    flops: Counter[str] = field(default_factory=Counter)  # by the data type of the operands
    bytes: float = 0
    traffic: float = 0
    ops: float = 0
    uncounted: set[str] = field(default_factory=set)


@dataclass(frozen=True)
class Count:
    """A forward pass with its backward pass, if it has one. A step may hold several."""

    execution: Execution
    mode: Mode | None  # None where the backward pass decides
    batch_shape: Shape | None
    tallies: dict[Pass, Tally]
    calls: Counter[int]  # by row
    saved: Counter[int | None]  # bytes, by row

    @property
    def has_backward(self) -> bool:
        return any(backward for _, backward in self.tallies)


@dataclass(slots=True)
class _Use:
    """What has been done with a tensor."""

    reads: Counter[Pass] = field(default_factory=Counter)
    writes: Counter[Pass] = field(default_factory=Counter)
    is_input: bool = False  # it was read before it was written
    is_of_forward: bool = True  # a backward pass did not make it
    last_backward_reader: Pass | None = None


class Ledger:
    """Ops must be entered in an order in which they can run."""

    def __init__(self) -> None:
        self._tallies: dict[Pass, Tally] = {}
        self._uses: dict[Tensor, _Use] = {}
        self._calls: Counter[int] = Counter()
        self._kept: dict[Tensor, int | None] = {}

    def call(self, row: int, repeats: int = 1) -> None:
        """A forward call of a timed layer. A step with more calls than this has more work."""
        self._calls[row] += repeats

    def op(
        self,
        payer: Payer,
        reads: Iterable[Access],
        writes: Iterable[Access],
        flops: int = 0,
        dtype: str = "",
        repeats: int = 1,
    ) -> None:
        """One that runs a kernel, so not a view. `repeats` is for the body of a loop."""
        tally = self._tally(where := _pass_of(payer))
        tally.ops += repeats
        if flops:
            tally.flops[dtype] += flops * repeats
        for tensor, touched in reads:
            if (use := self._uses.get(tensor)) is None:
                use = self._uses[tensor] = _Use(is_input=True)
            use.reads[where] += touched * repeats
            use.last_backward_reader = where if where[1] else use.last_backward_reader
            tally.traffic += touched * repeats
        for tensor, touched in writes:
            if (use := self._uses.get(tensor)) is None:
                use = self._uses[tensor] = _Use(is_of_forward=not where[1])
            use.writes[where] += touched * repeats
            tally.traffic += touched * repeats

    def cannot_count(self, payer: Payer, op: str) -> None:
        """It may have FLOPs, and so the row shows none as if they were all."""
        self._tally(_pass_of(payer)).uncounted.add(op)

    def keep(self, payer: Payer, tensor: Tensor) -> None:
        """The forward pass saves it for the backward pass."""
        if not tensor.is_weight:
            self._kept.setdefault(tensor, _pass_of(payer)[0])

    def keep_what_backward_reads(self) -> None:
        """For a graph of a whole step. The first layer to need a tensor reads it last."""
        for tensor, use in self._uses.items():
            if use.last_backward_reader and use.is_of_forward and not tensor.is_weight:
                self._kept.setdefault(tensor, use.last_backward_reader[0])

    def saved(self) -> Counter[int | None]:
        """The bytes so far, by row."""
        saved: Counter[int | None] = Counter()
        for tensor, row in list(self._kept.items()):
            saved[row] += tensor.bytes
        return saved

    def close(self, execution: Execution, mode: Mode | None, batch_shape: Shape | None) -> Count:
        """What only one row touches is a temporary, which a better kernel would not need."""
        for tensor, use in self._uses.items():
            rows = {row for row, _ in (*use.reads, *use.writes)}
            if len(rows) == 1 and use.reads and not use.is_input:
                continue
            for where, touched in use.writes.items():
                self._tallies[where].bytes += min(touched, tensor.bytes)
            for where, touched in use.reads.items():
                if use.is_input or any(row != where[0] for row, _ in use.writes):
                    self._tallies[where].bytes += min(touched, tensor.bytes)
        return Count(execution, mode, batch_shape, self._tallies, self._calls, self.saved())

    def _tally(self, where: Pass) -> Tally:
        return self._tallies.get(where) or self._tallies.setdefault(where, Tally())


def _pass_of(payer: Payer) -> Pass:
    return payer.layers[-1] if payer.layers else None, payer.backward
