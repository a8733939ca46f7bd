"""Record the encrypted runs of one circuit, and report on them."""

from __future__ import annotations

import ctypes
from collections import Counter
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from layerclock import _core
from layerclock._frameworks.concrete import private_concrete
from layerclock._frameworks.concrete.compiling import Plan
from layerclock._frameworks.concrete.scopes import Chain
from layerclock._frameworks.patching import Function
from layerclock._frameworks.torch import anatomy
from layerclock._frameworks.torch.tracker import thread
from layerclock._model.profile import Profile, Row
from layerclock._model.records import Mode, Signal
from layerclock._runtime.attribution import Attribution
from layerclock._runtime.layer_node import LayerNode
from layerclock._runtime.positions import Position
from layerclock._runtime.scopes import Kind, Scope
from layerclock._runtime.selection import Selection
from layerclock._runtime.session import Session
from layerclock._runtime.stamps import signals_for_move

_NO_WORK = "has no work in the circuit: it was folded into a neighbour, or dropped"
_PARAMETERS = (
    "The circuit has {} sets of cryptographic parameters, so its bootstraps differ in cost."
)


@cache
def library() -> ctypes.CDLL:
    """Load it before a circuit with markers runs or is simulated, or they would be printed."""
    markers = ctypes.CDLL(
        str(Path(_core.__file__).with_name("libfhe_markers.so")), ctypes.RTLD_GLOBAL
    )
    original = ctypes.CDLL(private_concrete.lookup_runtime_lib()).memref_trace_message
    markers.layerclock_attach_fhe(ctypes.c_void_p(_core.API_ADDRESS), original)
    markers.layerclock_set_stamps.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int32]
    return markers


class Runs(Session):
    """Every run is timed, whatever `every` is: a marker is as nothing beside a bootstrap."""

    def __init__(self, model: Any, selection: Selection, plan: Plan) -> None:
        super().__init__(model, replace(selection, every=1, costs=False), anatomy)
        self.plan, self._has_run = plan, False
        self._calls: Counter[int] = Counter()
        for call in plan.calls:
            if node := self._node_of(call.chain):
                self._calls[node.number] += 1
                node.saw_output(call.output_shape)
        self._fusions = [
            (guest, host)
            for guest, host in (map(self._node_of, pair) for pair in plan.fused)
            if host
        ]
        attributions = list(map(self._attribution_of, plan.owners))
        self._layers = [each.payer.layers for each in attributions]
        stamps = [number for each in attributions for number in each.stamp]
        self._stamps = (ctypes.c_int32 * len(stamps))(*stamps)
        run = Position.outside(self.replicas[0]).enter(Scope(Kind.RUN, self.model, "predict"))
        self._in_step = run.enter(Scope(Kind.STEP, self.model))

    def run(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        thread_id, failed = thread.tracker.thread_id, True
        _core.write(signals_for_move(None, self._in_step), thread_id)
        try:
            if not self._has_run:
                self.journal.signal(Signal.WARM_UP)
            library().layerclock_set_stamps(self._stamps, len(self._layers), thread_id)
            result = original(*args, **kwargs)
            self._has_run, failed = True, False
        finally:
            _core.write(signals_for_move(self._in_step, None, failed=failed), thread_id)
            library().layerclock_set_stamps(None, 0, thread_id)
        thread.tracker.collect_if_between_steps()
        return result

    def advice(self) -> str:
        return (
            "Run the circuit with fhe='execute'. A simulation is not encrypted, so it is not timed."
        )

    def report(self, mode: Mode | None, in_passing: bool = False) -> Profile:
        profile, sets = super().report(mode, in_passing), self.plan.parameter_sets
        numbers = {path: number for number, path in self.tree.timed_paths().items()}
        return replace(
            profile,
            layers=tuple(self._completed(row, numbers[row.path]) for row in profile.layers),
            bootstraps=self.plan.total_bootstraps,
            notes=(*profile.notes, *([_PARAMETERS.format(sets)] if sets > 1 else [])),
        )

    def _completed(self, row: Row, number: int) -> Row:
        counts = (self.plan.bootstraps[i] for i, at in enumerate(self._layers) if number in at)
        fusions = self._fusions
        hosts = {host.path: None for guest, host in fusions if guest and guest.number == number}
        guests = {_name_of(guest): None for guest, host in fusions if host.number == number}
        notes = [f"fused with {', '.join(guests)} into one lookup, all counted here"] * bool(guests)
        notes += [f"fused into the lookup of {', '.join(hosts)}, and counted there"] * bool(hosts)
        if not (notes or row.forward):
            notes = [_NO_WORK if self._calls[number] else "did not run: not called"]
        return replace(
            row,
            calls=float(self._calls[number]),
            bootstraps=sum(counts) if row.forward else None,
            note="; ".join(notes) or None,
        )

    def _attribution_of(self, chain: Chain) -> Attribution:
        attribution = self.replicas[0].attribution
        for module in (self.model, *chain):
            attribution = attribution.in_layer(module())
        return attribution

    def _node_of(self, chain: Chain) -> LayerNode | None:
        """The innermost of the model's modules in a chain of calls."""
        caller = self._attribution_of(chain).caller
        return None if caller is self.tree.root else caller


def _name_of(node: LayerNode | None) -> str:
    return "the model's own code" if node is None else node.path
