"""The instrumented models."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, ParamSpec, TypeAlias, TypeVar

from layerclock._analysis.journal import Journal
from layerclock._frameworks.keras import libraries
from layerclock._frameworks.tensorflow import anatomy, private_tf
from layerclock._frameworks.tensorflow.hooks.frames import Kind, OpGroup, Scope, Stack
from layerclock._frameworks.tensorflow.hooks.standing import Standing, standing_in
from layerclock._model.records import Mode
from layerclock._runtime.selection import Selection
from layerclock._runtime.session import Recording

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


@dataclass(eq=False)
class Track:
    """The timeline of one model on one replica."""

    session: Session
    replica: int
    journal: Journal = field(default_factory=Journal)


class Session(Recording):
    def __init__(self, model: Any, selection: Selection) -> None:
        super().__init__(model, selection, anatomy)
        self.tracks = [Track(self, 0, self.journal)]  # which also holds what replicas share
        self.devices: tuple[str, ...] = ()  # of the replicas, under a strategy
        self.weights_device: str | None = None
        self.transitions: dict[Hashable, Any] = {}  # a cache, for `hops`
        self.untimed_group = OpGroup((Scope(Kind.UNTIMED, untimed=(self,)),), ())
        self.trace_count = private_tf.trace_count()
        self.replaced_step_functions = False
        self.has_seeded_ops = False
        self.fitting = self.validating = False
        self.in_callbacks = False
        self.module_scans = 0
        self.steps_per_execution = libraries.steps_per_execution(model)
        self.epoch_callback_seconds = 0.0  # of the begin event of the epoch under way
        # The batches under way: when each began, its begin event's seconds, and if it is of a fit.
        self.batches: dict[Mode, tuple[float, float, bool]] = {}
        strategy = getattr(model, "distribute_strategy", None)
        if strategy is not None and not private_tf.is_default_strategy(strategy):
            self.spread_over(tuple(strategy.extended.worker_devices))

    def spread_over(self, devices: tuple[str, ...]) -> None:
        if len(devices) > len(self.devices):
            self.tracks += [Track(self, i) for i in range(len(self.tracks), len(devices))]
            self.devices = devices
            self.transitions.clear()

    def weights(self) -> list[Any]:
        return anatomy.weights_of(self.tree.root.layer())

    def clear(self) -> None:
        super().clear()
        for track in self.tracks[1:]:
            track.journal.clear()


# By the id of the model, since a layer need not be hashable.
sessions: dict[int, Session] = {}
trials: set[Session] = set()  # those whose steps layerclock runs itself

Positions: TypeAlias = dict[Track, Standing]


def locate(stack: Stack) -> Positions:
    """Where `place` lies for each model that it concerns, on each replica."""
    concerned: dict[Session, None] = {}
    devices: tuple[str, ...] = ()
    for scope in stack:
        devices = scope.devices or devices
        if scope.kind is Kind.STEP_BLOCK:
            concerned |= dict.fromkeys(list(sessions.values()))
        elif scope.subject and (session := sessions.get(id(scope.subject()))):
            concerned[session] = None
            session.spread_over(devices)
    if stack and stack[-1].kind is Kind.STAGE and all(f.kind is not Kind.LAYER for f in stack):
        for session in concerned:
            session.complain(
                f"mark(x, {stack[-1].name!r}) was called outside any layer, so it has no row. "
                f"There, use a block: with layerclock.region({stack[-1].name!r})."
            )
    untimed = [session for scope in stack for session in scope.untimed]
    return {
        track: position
        for session in concerned
        if not (session.stopped or session in untimed)
        for track in session.tracks
        if (position := standing_in(session.tree, track.replica, stack))
    }


def note_output(positions: Positions, scope: Scope) -> None:
    for position in positions.values():
        if position.call is scope and position.caller and scope.output_shape is not None:
            position.caller.saw_output(scope.output_shape)


def guarded(function: Callable[Parameters, Result]) -> Callable[Parameters, Result | None]:
    """For bookkeeping that runs inside the user's training: a fault stops timing, not training."""

    @functools.wraps(function)
    def call(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result | None:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            for session in list(sessions.values()):
                session.stop_after(error)
                session.transitions.clear()
            return None

    return call
