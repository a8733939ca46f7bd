"""Record the encrypted runs of one circuit, and report on them."""

from __future__ import annotations

import ctypes
from collections import Counter
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from layerclock import _core
from layerclock._concrete import private_concrete
from layerclock._concrete.compiling import Plan
from layerclock._concrete.scopes import Chain
from layerclock._patching import Function
from layerclock._results import journal
from layerclock._results.layer_tree import Branch
from layerclock._results.profile import Profile, Row
from layerclock._results.recording import Recording
from layerclock._results.selection import Selection
from layerclock._results.sites import Signal, Site, run_tag
from layerclock._results.snapshot import take_snapshot
from layerclock._torch import anatomy
from layerclock._torch.walker import thread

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
    markers.layerclock_route.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int32]
    return markers


class Runs(Recording):
    """Every run is timed, whatever `every` is: a marker is as nothing beside a bootstrap."""

    def __init__(self, model: Any, selection: Selection, plan: Plan) -> None:
        super().__init__(model, selection, anatomy)
        self.plan, self._has_run = plan, False
        self._calls: Counter[int] = Counter()
        for call in plan.calls:
            if branches := self._branches(call.chain):
                self._calls[branches[-1].number] += 1
                branches[-1].saw_output(call.output_shape)
        self._layers = [
            tuple(dict.fromkeys(each.number for each in self._branches(chain) if each.timed))
            for chain in plan.owners
        ]
        self._fusions = [
            (guest[-1] if guest else None, host[-1])
            for guest, host in (map(self._branches, pair) for pair in plan.fused)
            if host
        ]
        sites = (self.journal.number(Site("forward", at, in_model=True)) for at in self._layers)
        stamps = [each for site in sites for each in (self.journal.channel, site, 0)]
        self._stamps = (ctypes.c_int32 * len(stamps))(*stamps)

    def run(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        channel, tag, lane = self.journal.channel, run_tag("predict"), thread.lane
        ending = [channel, Signal.ABORT, 0]
        _core.write([channel, Signal.RUN_BEGIN, tag], lane)
        try:
            if not self._has_run:
                self.journal.signal(Signal.WARM_UP)
            library().layerclock_route(self._stamps, len(self._layers), lane)
            result = original(*args, **kwargs)
            self._has_run = True
            ending = [channel, Signal.STEP_END, tag, channel, Signal.RUN_END, 0]
        finally:
            _core.write(ending, lane)
            library().layerclock_route(None, 0, lane)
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

    def _branches(self, chain: Chain) -> list[Branch]:
        """The model's modules along a chain of calls, with the containers in between."""
        branches, caller = [], self.tree.root
        for reference in chain:
            branch = self.tree.find(reference(), caller)
            if branch is not None and branch is not self.tree.root:
                branches += branch.reached_from(caller)
                caller = branch
        return branches


def _name_of(branch: Branch | None) -> str:
    return "the model's own code" if branch is None else branch.path
