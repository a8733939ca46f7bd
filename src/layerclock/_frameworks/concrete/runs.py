"""Record the encrypted runs of one circuit, and report on them."""

from __future__ import annotations

import ctypes
from collections import Counter
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from layerclock import _core
from layerclock._analysis import journal
from layerclock._analysis.snapshot import take_snapshot
from layerclock._frameworks.concrete import private_concrete
from layerclock._frameworks.concrete.compiling import Plan
from layerclock._frameworks.concrete.scopes import Chain
from layerclock._frameworks.patching import Function
from layerclock._frameworks.torch import anatomy
from layerclock._frameworks.torch.walker import thread
from layerclock._model.profile import Profile, Row
from layerclock._model.records import Payer, Signal, run_tag
from layerclock._runtime.layer_tree import LayerNode
from layerclock._runtime.selection import Selection
from layerclock._runtime.session import Recording

_NO_RUNS = "Run the circuit with fhe='execute'. A simulation is not encrypted, so it is not timed."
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


class Runs(Recording):
    """Every run is timed, whatever `every` is: a marker is as nothing beside a bootstrap."""

    def __init__(self, model: Any, selection: Selection, plan: Plan) -> None:
        super().__init__(model, selection, anatomy)
        self.plan, self._has_run = plan, False
        self._calls: Counter[int] = Counter()
        for call in plan.calls:
            if nodes := self._nodes(call.chain):
                self._calls[nodes[-1].number] += 1
                nodes[-1].saw_output(call.output_shape)
        self._layers = [
            tuple(dict.fromkeys(each.number for each in self._nodes(chain) if each.timed))
            for chain in plan.owners
        ]
        self._fusions = [
            (guest[-1] if guest else None, host[-1])
            for guest, host in (map(self._nodes, pair) for pair in plan.fused)
            if host
        ]
        payers = (self.journal.number(Payer("forward", at, in_model=True)) for at in self._layers)
        stamps = [each for payer in payers for each in (self.journal.channel, payer, 0)]
        self._stamps = (ctypes.c_int32 * len(stamps))(*stamps)

    def run(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        channel, tag, thread_id = self.journal.channel, run_tag("predict"), thread.thread_id
        ending = [channel, Signal.ABORT, 0]
        _core.write([channel, Signal.RUN_BEGIN, tag], thread_id)
        try:
            if not self._has_run:
                self.journal.signal(Signal.WARM_UP)
            library().layerclock_set_stamps(self._stamps, len(self._layers), thread_id)
            result = original(*args, **kwargs)
            self._has_run = True
            ending = [channel, Signal.STEP_END, tag, channel, Signal.RUN_END, 0]
        finally:
            _core.write(ending, thread_id)
            library().layerclock_set_stamps(None, 0, thread_id)
        journal.collect_if_due()
        return result

    def report(self, name: str) -> Profile:
        facts = self.tree.facts()
        profile = take_snapshot(
            [self.journal],
            ["CPU"],
            None,
            model=name,
            layers=facts,
            notes=self.notices,
            advice=_NO_RUNS,
        )
        numbers, sets = {each.path: each.number for each in facts}, self.plan.parameter_sets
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

    def _nodes(self, chain: Chain) -> list[LayerNode]:
        """The model's modules along a chain of calls, with the containers in between."""
        nodes, caller = [], self.tree.root
        for reference in chain:
            node = self.tree.find(reference(), caller)
            if node is not None and node is not self.tree.root:
                nodes += node.reached_from(caller)
                caller = node
        return nodes


def _name_of(node: LayerNode | None) -> str:
    return "the model's own code" if node is None else node.path
