"""Decide who pays for each kernel of a compiled program, and what the markers between them write.

A compiler fuses the ops of several layers into one kernel, and runs kernels in an order of its own.
Calls and steps are still recorded in the order of the source, as if nothing had been compiled.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from layerclock._model.records import Fusion, Payer, Signal, split_tag
from layerclock._runtime.positions import Position, Positions
from layerclock._runtime.scopes import Scope
from layerclock._runtime.session import Replica
from layerclock._runtime.stamps import Stamps, stamps_for_move

MIXED_STEPS = (
    "A compiled function holds several steps and runs their kernels in turn, so only means and "
    "shares are right, not medians. Make it one step with `with layerclock.step():`."
)
_LEAST_SHARE = 0.01
_NOBODY: dict[Payer | None, float] = {None: 1}


class Group(NamedTuple):
    """Ops that follow each other in the source, within the same scopes."""

    positions: Positions
    entered: Scope | None = None  # the scope that starts here

    @property
    def payers(self) -> tuple[tuple[Replica, Payer], ...]:
        return tuple((replica, at.attribution.payer) for replica, at in self.positions.items())


class Op(NamedTuple):
    group: int | None  # None if it has no sure owner
    bytes: float  # that it reads and writes
    flops: float = 0  # only of a convolution or product


class Kernel(NamedTuple):
    ops: Sequence[Op]
    has_markers: bool = False  # a loop or branch with markers of its own. It is one op.


class Plan(NamedTuple):
    markers: list[Stamps]  # before each kernel, and after the last. Most are empty.
    hides_products: bool  # some kernel holds the convolutions or products of several rows
    mixes_steps: bool = False  # it holds several steps, and runs a product of one during another


def plan(
    groups: Sequence[Group], kernels: Sequence[Kernel], outside: Positions, apart: bool = False
) -> Plan:
    """`groups` are in the order of the source, and `kernels` in that in which they run.

    With `apart`, barriers in the source have kept the compiler from fusing across layers.
    """
    markers: list[Stamps] = [{} for _ in range(len(kernels) + 1)]
    hides_products = mixes_steps = False
    for replica in {r: None for at in (outside, *(g.positions for g in groups)) for r in at}:
        planner = _Planner(replica, groups, outside, apart)
        for marker, stamps in zip(markers, planner.stamps_around(kernels), strict=True):
            if stamps:
                marker[replica] = stamps
        hides_products |= planner.hides_products
        mixes_steps |= planner.mixes_steps
    return Plan(markers, hides_products, mixes_steps)


class _Charge(NamedTuple):
    """How one kernel's time is divided. A payer of None is no part of the model's steps."""

    shares: dict[Payer | None, float]
    group: int | None  # the last that pays, in the step that pays most
    is_major: bool  # it must count in its own step, even if that ends the one before


class _Stamp(NamedTuple):
    code: Payer | int  # or a signal
    tag: int = 0


class _Planner:
    """The stamps of one replica of one model."""

    def __init__(
        self, replica: Replica, groups: Sequence[Group], outside: Positions, apart: bool
    ) -> None:
        self._apart = apart
        self._replica, self._groups = replica, [Group(outside), *groups, Group(outside)]
        self._at = [_in_a_step(group.positions.get(replica)) for group in self._groups]
        # Groups of one step, or of one pass of one call, have the same number.
        keys = [at and (at.owner, at.step) for at in self._at]
        self._steps = list(accumulate(a != b for a, b in zip([keys[0], *keys], keys, strict=False)))
        self._reached = 0  # the group up to which calls and steps have been recorded
        self._charged: set[tuple[int, Payer | None]] = set()  # with the number of the step
        self._seen = set(at.attribution.payer.layers if (at := self._at[0]) else ())
        self.hides_products = self.mixes_steps = False

    def stamps_around(self, kernels: Sequence[Kernel]) -> list[list[int]]:
        charges = [self._charge_of(kernel) for kernel in kernels]
        # For each kernel, the earliest step that still has a kernel to run.
        steps = [self._steps[-1] if c.group is None else self._steps[c.group] for c in charges]
        unfinished = list(accumulate(reversed(steps), min))[::-1]

        starts = zip(self._groups, self._at, strict=True)
        has_several = sum(bool(at and _starts_step(at, group.entered)) for group, at in starts) > 1
        if has_several:  # a payer's kernels may all count in other steps
            self._charged.clear()

        markers: list[list[_Stamp]] = []
        last: dict[Payer | None, float] = {self._payer_of(0): 1}
        for kernel, charge, earliest in zip(kernels, charges, unfinished, strict=True):
            passed = self._advance(charge.group) if self._is_due(charge, earliest) else []
            shares = charge.shares if self._at[self._reached] else _NOBODY
            if has_several and charge.is_major and charge.group is not None:
                self.mixes_steps |= self._steps[charge.group] != self._steps[self._reached]
            is_same = len(shares) == 1 and shares.keys() == last.keys() and not kernel.has_markers
            if is_same and not passed:
                markers.append([])
                continue
            opening = [_stamp_of(next(iter(shares)))] if self._at[self._reached] else []
            markers.append([*_rest_of(last), *_joined(passed, opening)])
            last = shares
        passed, outside = self._advance(len(self._groups) - 1), self._payer_of(0)
        returning = [_Stamp(outside)] if outside and (passed or [*last] != [outside]) else []
        markers.append([*_rest_of(last), *_joined(passed, returning)])
        return list(map(self._numbered, markers))

    def _payer_of(self, group: int) -> Payer | None:
        return at.attribution.payer if (at := self._at[group]) else None

    def _charge_of(self, kernel: Kernel) -> _Charge:
        """Convolutions and products divide a kernel by their FLOPs, and other ops ride free.

        A kernel without one is divided by the bytes that its ops read and write.
        """
        has_products = any(op.flops for op in kernel.ops)
        owned = [(op.group + 1, op) for op in kernel.ops if op.group is not None]
        paying = [
            (group, op.flops or op.bytes) for group, op in owned if op.flops or not has_products
        ]
        shares = self._shares_of(paying)
        passengers = tuple(
            (payer, max(round(share, 2), _LEAST_SHARE))
            for payer, share in self._shares_of([(group, op.bytes) for group, op in owned]).items()
            if payer and payer not in shares
        )
        if not paying:
            return _Charge({self._unowned(passengers): 1}, None, False)
        fusion = Fusion(tuple(shares) if len(shares) > 1 else (), passengers, apart=self._apart)
        self._charged.update((self._steps[group], self._payer_of(group)) for group, _ in paying)
        self.hides_products |= has_products and len({p.layers for p in shares if p}) > 1
        in_steps = (group for group, _ in paying if self._at[group] or kernel.has_markers)
        last = max(in_steps, key=lambda group: shares[self._payer_of(group)], default=None)
        if last is not None:
            last = max(group for group, _ in paying if self._steps[group] == self._steps[last])
        fused = {payer and payer._replace(fusion=fusion): share for payer, share in shares.items()}
        return _Charge(fused, last, has_products or kernel.has_markers)

    def _shares_of(self, weights: Sequence[tuple[int, float]]) -> dict[Payer | None, float]:
        """From the weights of groups. In the order of the source, with None last."""
        totals: Counter[Payer | None] = Counter()
        for group, weight in sorted(weights, key=lambda each: (not self._at[each[0]], each)):
            totals[self._payer_of(group)] += max(int(weight), 1)
        whole = totals.total()
        return {payer: total / whole for payer, total in totals.items()}

    def _unowned(self, passengers: tuple[tuple[Payer, float], ...]) -> Payer:
        """All of a program that a layer calls is at least that layer's."""
        outside = self._payer_of(0)
        payer = outside if outside and outside.layers else Payer("other")
        return payer._replace(fusion=Fusion((), passengers, not payer.layers, self._apart))

    def _is_due(self, charge: _Charge, earliest_unfinished: int) -> bool:
        """Whether to record all that comes before this kernel's group in the source.

        A compiler runs a small kernel of the next step or pass early, or one of the last late. That
        kernel keeps its payer, and counts in the step that is under way.
        """
        if charge.group is None or charge.group <= self._reached:
            return False
        if charge.is_major or not self._at[self._reached]:
            return True
        if self._steps[charge.group] == self._steps[self._reached]:
            return any(payer and payer.layers for payer in charge.shares)
        return earliest_unfinished >= self._steps[charge.group]

    def _advance(self, group: int | None) -> list[_Stamp]:
        """Signals, calls, and the payers that have no kernel, so that their rows show they ran."""
        stamps, payers = [], self._replica.journal.payers
        while group is not None and self._reached < group:
            old, new = self._groups[self._reached : self._reached + 2]
            self._reached += 1
            moved = stamps_for_move(old.positions, new.positions, new.entered)
            triples = moved.get(self._replica, ())
            for code, tag in zip(triples[1::3], triples[2::3], strict=True):
                if code < 0:
                    stamps.append(_Stamp(code, tag))
                elif self._needs_stamp(payers[code]):
                    self._seen.update(payers[code].layers)
                    stamps.append(_Stamp(payers[code]))
                    self._charged.add((self._steps[self._reached], self._payer_of(self._reached)))
        return stamps

    def _needs_stamp(self, payer: Payer) -> bool:
        """Rows are listed as they first show up. The calls in a loop come only with its kernel."""
        is_charged = (self._steps[self._reached], payer) in self._charged
        return not (is_charged and self._seen.issuperset(payer.layers))

    def _numbered(self, stamps: Sequence[_Stamp]) -> list[int]:
        journal = self._replica.journal
        return [
            number
            for code, tag in stamps
            for number in (
                journal.channel,
                code if isinstance(code, int) else journal.number(code),
                tag,
            )
        ]


def _in_a_step(position: Position | None) -> Position | None:
    return position if position and position.owner else None


def _starts_step(at: Position, entered: Scope | None) -> bool:
    return entered is not None and entered is (at.step or at.owner) and not entered.backward


def _stamp_of(payer: Payer | None, tag: int = 0) -> _Stamp:
    return _Stamp(payer or Signal.BREAK, tag)


def _rest_of(shares: dict[Payer | None, float]) -> list[_Stamp]:
    """When a shared kernel has ended, the stamps that say at what point each later share began."""
    payers, sizes = list(shares), list(shares.values())
    return [
        _stamp_of(payers[i], split_tag(sizes[i - 1] / sum(sizes[i - 1 :])))
        for i in range(1, len(payers))
    ]


def _joined(passed: list[_Stamp], opening: list[_Stamp]) -> list[_Stamp]:
    """One record does for a call and for its first kernel."""
    last, first = passed[-1].code if passed else None, opening[0].code if opening else None
    if isinstance(last, Payer) and isinstance(first, Payer):
        plain = last._replace(starts_call=False, batch_shape=None, fusion=first.fusion)
        if plain == first:
            return [*passed[:-1], _Stamp(last._replace(fusion=first.fusion))]
    return [*passed, *opening]
