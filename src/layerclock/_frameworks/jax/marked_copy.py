"""One copy of a program, with markers for some models and for one place that it is called from."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import cache
from typing import Any

import jax

from layerclock._frameworks.jax import accounting, compiling, handlers, jaxprs, private_jax
from layerclock._frameworks.jax.describing import Description
from layerclock._frameworks.jax.session import JaxSession
from layerclock._frameworks.jax.tracker import JaxTracker
from layerclock._frameworks.xla.marking import Findings
from layerclock._frameworks.xla.source import Source
from layerclock._model.records import Signal
from layerclock._runtime import positions
from layerclock._runtime.kernels import MIXED_STEPS, Group
from layerclock._runtime.scopes import Kind, Scope, Stack

# For the CPU, XLA would drop the barriers before it fuses, and make a small loop one kernel.
_DROPS_BARRIERS, _FUSES_LOOPS = "cse_barrier_expander", "small-while-loop-hoisting"


class HidesLayers(Exception):
    """Fusion has put one layer's product in another's kernel, so the layers must be kept apart."""


class MarkedCopy:
    def __init__(
        self,
        jaxpr: Any,
        parameters: dict[str, Any],
        sessions: Sequence[JaxSession],
        outer: Stack,
        fused: bool | None,
    ) -> None:
        """`parameters` are those of the user's call, and `outer` is the stack at that."""
        self._sessions, self._outer, self.fused = sessions, outer, fused
        self._devices: tuple[Any, ...] = ()
        self._has_run = self.has_compiled = False
        # A run is one step, unless it is part of one or says itself where its steps are.
        has_steps = any(x.scope.kind is Kind.STEP_BLOCK for x in jaxprs.labels_in(jaxpr))
        is_trainers = any(scope.kind is Kind.RUN for scope in outer)
        self._around = () if has_steps or is_trainers else (Scope(Kind.STEP_BLOCK),)
        self._description = Description(jaxpr, self._row_of, apart=fused is False)
        options = parameters["compiler_options_kvs"]
        if fused is False and sessions[0].runs_on[0].platform == "cpu":
            passes = [_DROPS_BARRIERS, *[_FUSES_LOOPS] * self._description.has_bodies]
            options = (*options, ("xla_disable_hlo_passes", ",".join(passes)))
        self._changes = {
            "jaxpr": self._description.jaxpr,
            "name": compiling.name_for(self, parameters["name"]),
            "compiler_options_kvs": options,
        }

    @property
    def is_current(self) -> bool:
        return not any(each.stopped for each in self._sessions)

    def run(self, run: Callable[[dict[str, Any], bool], Any], tracker: JaxTracker) -> Any:
        for session in self._sessions:
            if self._devices and session.runs_on is not self._devices:
                session.move_to(self._devices)
            tracker.check_alone(session)
        try:
            tracker.is_dispatching = True
            with private_jax.keeping_names():
                results = run(self._changes, self._has_run)
        finally:
            tracker.is_dispatching = False
        self._has_run = True
        for session in self._sessions:
            session.name_streams()
        return results

    def source_for(self, devices: Sequence[Any]) -> Source:
        """`devices` are those of all processes."""
        handlers.check(devices[0])
        count, process = len(devices), jax.process_index()
        self._devices = devices = tuple(each for each in devices if each.process_index == process)
        for session in self._sessions:
            session.move_to(devices)
            if session.journal.warm_ups:  # else it was traced just now
                session.journal.note_trace()
        ordinals = {
            replica: handlers.ordinal_of(device)
            for session in self._sessions
            for replica, device in zip(session.replicas, devices, strict=False)
        }

        def locate(stack: Stack) -> positions.Positions:
            return {x: at for x, at in self._locate(stack).items() if x in ordinals}

        source = self._description.source(self._around, cache(locate), ordinals, count > 1)
        mode = next((each.mode for each in self._outer if each.kind is Kind.RUN), None)
        return accounting.account(self._description, source, self._sessions, count, mode)

    def review(self, source: Source, findings: Findings) -> None:
        if (findings.hides_layers or findings.mixes_steps) and self.fused is None:
            raise HidesLayers
        for session in self._sessions if findings.mixes_steps else ():
            session.complain(MIXED_STEPS)
        for group, caveat in findings.caveats.items():
            source.add_caveat(group, caveat)
        for replica in source.devices or ():
            replica.journal.signal(Signal.WARM_UP)
        self.has_compiled = True

    def _locate(self, stack: Stack) -> positions.Positions:
        by_model = {id(each.model()): each for each in self._sessions}
        return positions.locate((*self._outer, *stack), by_model)

    def _row_of(self, stack: Stack) -> Hashable:
        return Group(self._locate((*self._around, *stack))).payers
