"""Work out who pays for each part of a graph, when it is called for one model from one place."""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any, TypeAlias

import torch

from layerclock._frameworks.torch import private_torch
from layerclock._frameworks.torch.compiled.outline import Outline
from layerclock._frameworks.torch.tracker import thread
from layerclock._runtime.attribution import Attribution
from layerclock._runtime.kernels import Group, Kernel, plan
from layerclock._runtime.positions import Position, note_output
from layerclock._runtime.scopes import Kind, Scope
from layerclock._runtime.session import Replica

Markers: TypeAlias = list[Sequence[int]]  # the stamps of each

# A graph runs within one step, so its stamps are the same in every step, and any stands for it.
_STEP = Scope(Kind.STEP_BLOCK)
_LOSS = Scope(Kind.PHASE, phase="loss")


class Binding:
    def __init__(
        self,
        outline: Outline,
        modules: Sequence[Any],
        replica: Replica,
        outside: Attribution,
        whole: Attribution,
    ) -> None:
        """`modules` are those of the outline's calls, and `outside` is where it is called from.

        `whole` pays for it as a whole. That is `outside`, unless the graph holds the model's call.
        """
        self.replica, self.whole = replica, whole
        self._plans: dict[Hashable, Markers] = {}
        self._groups: list[Group] = []
        inside = {None: Position(replica, outside, _STEP)} | dict[int, Position]()
        counted: Attribution | None = whole  # its call has been recorded
        has_called_model = False
        for call, starts_call, is_loss in outline.groups:
            scope = None
            if call is not None and starts_call:
                module, parent = modules[call], outline.calls[call].parent
                inside[call], scope = _entered(inside[parent], module)
                if inside[call].attribution is counted:
                    scope = counted = None
                if (shape := outline.output_shapes.get(call)) is not None:
                    note_output({replica: inside[call]}, module, shape)
            at = inside[call]
            has_called_model |= at.attribution.caller is not None
            if is_loss or (has_called_model and at.attribution.caller is None):
                at = at.enter(_LOSS) if is_loss or torch.is_grad_enabled() else at
            self._groups.append(Group({replica: at}, scope))

    def entries(self) -> list[tuple[Position, Scope | None]]:
        """Where each group is, with the call that starts there."""
        return [(each.positions[self.replica], each.entered) for each in self._groups]

    def markers(
        self,
        program: Hashable,
        kernels: Sequence[Kernel],
        backward_start: Attribution | None,
        counts_calls: bool,
    ) -> Markers:
        """For a forward program, or for a backward one in a pass that began at `backward_start`."""
        if (key := (program, backward_start, counts_calls)) not in self._plans:
            thread.tracker.in_a_break(partial(self._plan, key, kernels))
        return self._plans[key]

    def _plan(self, key: tuple[Any, Attribution | None, bool], kernels: Sequence[Kernel]) -> None:
        _, start, counts_calls = key
        replica, whole, groups = self.replica, self.whole, self._groups
        if start:
            whole = whole.mirrored(start)
            mirrors = (each.positions[replica].attribution.mirrored(start) for each in groups[::-1])
            groups = [Group({replica: Position(replica, each, _STEP)}) for each in mirrors]
            last = len(groups) - 1
            kernels = [
                Kernel(
                    [op if op.group is None else op._replace(group=last - op.group) for op in ops]
                )
                for ops, _ in kernels
            ]
        elif not counts_calls:
            groups = [Group(each.positions) for each in groups]
        markers = plan(groups, kernels, {replica: Position(replica, whole, _STEP)}).markers
        self._plans[key] = [each.get(replica, ()) for each in markers]


def _entered(outer: Position, module: Any) -> tuple[Position, Scope | None]:
    """The graph of a compiled module may begin with the call that is already under way."""
    if (caller := outer.attribution.caller) and caller.layer() is module:
        return outer, None
    if isinstance(module, private_torch.Loss):
        outer = outer.enter(_LOSS)
    return outer.enter(scope := Scope(Kind.LAYER, weakref.ref(module))), scope
