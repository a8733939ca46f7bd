"""Follow scopes into the step that they belong to, for each model and each of its replicas."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from layerclock._model.records import OutputShape
from layerclock._runtime.attribution import Attribution
from layerclock._runtime.scopes import Kind, Scope, Stack
from layerclock._runtime.session import Replica, Session

_BESIDE_STEPS = (Kind.REGION, Kind.PHASE)


@dataclass(eq=False, slots=True)
class Position:
    """Where one replica of a model is. It is never changed."""

    replica: Replica
    attribution: Attribution
    # What the time is recorded under: a run, a step block or, in the user's own loop, the
    # outermost call of the model, of a part of it, a region or a phase. With None, nothing is.
    owner: Scope | None = None
    step: Scope | None = None  # within a run or a step block
    innermost: Scope | None = None  # the last scope that started a step or a row

    @classmethod
    def outside(cls, replica: Replica) -> Position:
        return cls(replica, replica.attribution)

    @property
    def in_step(self) -> bool:
        return self.owner is not None and self.owner.kind not in _BESIDE_STEPS

    def enter(self, scope: Scope) -> Position:
        at, kind = self.attribution, scope.kind
        if kind is Kind.UNTIMED or (at.sealed and kind is not Kind.PHASE):
            return self
        subject = scope.subject() if scope.subject else None
        is_model = subject is not None and subject is self.replica.session.model()
        if kind is Kind.LAYER:
            if subject is None or not (self.in_step or at.tree.includes(subject)):
                return self
            inner = at.in_layer_on_demand(subject) if scope.on_demand else at.in_layer(subject)
            return self._in_row(inner, self.owner if self.in_step else scope, scope)
        if kind is Kind.REGION:
            is_free = self.owner is None or self.owner.in_own_loop
            owner = scope if is_model and is_free else self.owner
            return self._in_row(at.in_region(scope.name), owner, scope)
        if kind is Kind.UPDATE:
            return self._charging(at.in_update(at.tree.node_of(subject)))
        if kind is Kind.STAGE:
            return self._in_row(at.in_stage(scope.name), self.owner, scope)
        if kind is Kind.PHASE:
            owner = self.owner or (scope if scope.in_own_loop else None)
            return Position(
                self.replica, at.in_phase(scope.phase), owner, self.step, self.innermost
            )
        if kind is Kind.OPAQUE or kind is Kind.REPLICA:
            is_own = kind is Kind.REPLICA and scope.replica == self.replica.index
            return self if is_own else self._charging(at.as_a_whole(is_model))
        starts_step = not scope.backward and (is_model or kind is Kind.STEP_BLOCK)
        return self._in_step_of(scope) if starts_step else self

    def mirror_of(self, forward: Position | None) -> Position:
        """Where the gradients of the work at `forward` run, in a backward pass that began here."""
        if forward is None or forward.owner is None or forward.owner.in_own_loop:
            return self
        owner = self.owner if self.in_step else self.enter(forward.owner.mirrored()).owner
        attribution = forward.attribution.mirrored(self.attribution)
        return Position(self.replica, attribution, owner, self.step)

    def _charging(self, attribution: Attribution) -> Position:
        return Position(self.replica, attribution, self.owner, self.step, self.innermost)

    def _in_row(self, inner: Attribution, owner: Scope | None, scope: Scope) -> Position:
        if inner is self.attribution:
            return self
        return Position(self.replica, inner, owner, self.step, scope)

    def _in_step_of(self, scope: Scope) -> Position:
        if not self.in_step and scope.kind is not Kind.STEP:
            step = scope if scope.kind is Kind.STEP_BLOCK else None
            return Position(self.replica, self.attribution, scope, step, step or self.innermost)
        in_run = self.owner is not None and self.owner.kind is Kind.RUN
        if in_run and scope.kind is Kind.STEP and self.step is None:
            return Position(self.replica, self.attribution, self.owner, scope, scope)
        return self


Positions: TypeAlias = dict[Replica, Position]  # never changed either


def enter(outer: Positions, scope: Scope, starting: Iterable[Session] = ()) -> Positions:
    """The positions inside `scope`, for a framework that sees each scope as the program runs it."""
    joining = {each: Position.outside(each) for session in starting for each in session.replicas}
    return {
        replica: position.enter(scope)
        for replica, position in (joining | outer).items()
        if not replica.session.stopped
        if position.in_step or replica.session not in scope.untimed
    }


def locate(stack: Stack, sessions: Mapping[int, Session]) -> Positions:
    """The positions of the models that record at `stack`, which may have been traced long ago."""
    untimed, positions = [session for scope in stack for session in scope.untimed], {}
    for session in _concerned(stack, sessions):
        for replica in () if session.stopped or session in untimed else session.replicas:
            position = Position.outside(replica)
            for scope in stack:
                position = position.enter(scope)
            if position.owner is not None:
                positions[replica] = position
    return positions


def note_output(
    positions: Positions, layer: Any, shape: OutputShape, is_input: bool = False
) -> None:
    for position in positions.values() if shape is not None else ():
        caller = position.attribution.caller
        if caller and caller.layer() is layer and not position.attribution.payer.backward:
            # In every call, or a validation would make a dropout look as if it did nothing.
            caller.returns_input = is_input and (
                caller.returns_input or caller.output_shape is None
            )
            caller.saw_output(shape)


def _concerned(stack: Stack, sessions: Mapping[int, Session]) -> Iterable[Session]:
    concerned: dict[Session, None] = {}
    devices: tuple[str, ...] = ()
    for scope in stack:
        devices = scope.devices or devices
        if scope.kind is Kind.STEP_BLOCK:
            concerned |= dict.fromkeys(list(sessions.values()))
        elif scope.subject and (subject := scope.subject()) is not None:
            for key, session in list(sessions.items()):
                is_part = scope.kind is Kind.LAYER and session not in concerned
                if key == id(subject) or (is_part and session.tree.includes(subject)):
                    concerned[session] = None
                    session.spread_over(devices)
    if stack and stack[-1].kind is Kind.STAGE and all(s.kind is not Kind.LAYER for s in stack):
        for session in concerned:
            session.complain(
                f"mark(x, {stack[-1].name!r}) was called outside any layer, so it has no row. "
                f"There, use a block: with layerclock.region({stack[-1].name!r})."
            )
    return concerned
