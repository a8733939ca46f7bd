"""What is kept of one instrumented model, from `instrument` to `remove`."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from typing import Any

from layerclock import _core
from layerclock._analysis.journal import Journal
from layerclock._analysis.snapshot import LayerFacts, take_snapshot
from layerclock._errors import UnknownNameError, log
from layerclock._model.profile import Profile
from layerclock._model.records import Mode, Payer, Signal
from layerclock._model.work import Memory, Roofline
from layerclock._runtime import weights
from layerclock._runtime.activities import Activities
from layerclock._runtime.attribution import Attribution
from layerclock._runtime.counts import Counts
from layerclock._runtime.layer_node import LayerNode
from layerclock._runtime.layer_tree import Anatomy, LayerTree
from layerclock._runtime.roofline import Probe, roofline_of
from layerclock._runtime.sampler import Sampler
from layerclock._runtime.selection import Selection


class Replica:
    """The timeline of one model on one device. Most models have just one."""

    def __init__(self, session: Session, index: int) -> None:
        self.session, self.index, self.journal = session, index, Journal()
        self.attribution = Attribution(session.tree, self.journal, Payer("other"))


class Session:
    """It does not keep the model alive. A framework may add to it in a subclass."""

    def __init__(self, model: Any, selection: Selection, anatomy: Anatomy) -> None:
        self.selection, self._anatomy = selection, anatomy
        self.tree = LayerTree(model, selection, anatomy)
        self.model: weakref.ref[Any] = weakref.ref(model)
        self.replicas = [Replica(self, 0)]
        self.journal = self.replicas[0].journal  # which also holds what replicas share
        self._channels = [self.journal.channel]
        self.activities = Activities(self.activity_writer())
        self.devices: tuple[str, ...] = ()  # of the replicas, where a framework names them
        self.notices: list[str] = []
        self.samplers: dict[Hashable, Sampler] = {}
        self.first_callers: dict[Hashable, object] = {}  # whose calls count a loop's untimed steps
        self.can_measure_overhead = True  # not if untimed steps hold markers too
        self.paused = False  # its steps run as those that `every` leaves out
        self.awaits_backward = False  # a timed call has had no backward pass yet
        self.follows_updates = False  # its steps in the user's own loop end with the optimizer's
        self.held: tuple[bool, int] | None = None  # whether this such step is timed, and its calls
        self.stopped = False
        self.counts = Counts()
        self._memory: dict[int | None, Memory] = {}
        self._description: tuple[str, list[LayerFacts], list[str]] = ("", [], [])

    @property
    def leaves_steps_out(self) -> bool:
        return self.selection.every > 1 or self.paused

    def check_patterns(self) -> None:
        if complaints := self._unmatched_patterns():
            raise UnknownNameError(" ".join(complaints))

    def spread_over(self, devices: tuple[str, ...]) -> None:
        if len(devices) > len(self.devices):
            self.replicas += [Replica(self, i) for i in range(len(self.replicas), len(devices))]
            self.devices = devices
            self._channels[:] = [] if self.stopped else [x.journal.channel for x in self.replicas]
            self.drop_caches()

    def report(self, mode: Mode | None, in_passing: bool = False) -> Profile:
        """A report `in_passing` must not disturb training, so it measures no roofline."""
        name, layers, notes = self.describe()
        cpus = [f"CPU:{device.rpartition(':')[2]}" for device in self.devices]
        return take_snapshot(
            [replica.journal for replica in self.replicas],
            cpus if len(cpus) > 1 else ["CPU"],
            mode,
            model=name,
            layers=layers,
            faults=self.notices,
            notes=notes,
            every=self.selection.every,
            advice=self.advice(),
            weights=self.memory(),
            counts=self.counts.all() if self.selection.costs else None,
            roofline_for=partial(self._roofline, not in_passing),
        )

    def describe(self) -> tuple[str, list[LayerFacts], list[str]]:
        """The model's name, its layers and notes on it. Once it is gone, as they were last seen."""
        if (model := self.model()) is not None:
            self.tree.refresh()
            notes = [*self._unmatched_patterns(), *self.caveats()]
            self._description = self._anatomy.name_of(model), self.tree.facts(), notes
        return self._description

    def holders(self) -> dict[Hashable, tuple[LayerNode, Memory]]:
        """By the key of each weight, the layer whose it is."""
        return weights.holders(self.tree.root, self._anatomy.weights_in)

    def memory(self) -> dict[int | None, Memory]:
        """What comes with the weights of each row. Once the model is gone, as it was last seen."""
        if self.model() is not None:
            holders = self.holders()
            held = self.with_training_memory(holders) if self.selection.costs else holders.values()
            self._memory = weights.memory_by_row(held)
        return self._memory

    def sampler_for(self, loop: Hashable, mode: Mode | None) -> Sampler:
        if (loop, mode) not in self.samplers:
            sampler = Sampler(self.selection.every, self.journal.stopwatch.add_loop(mode))
            self.samplers.setdefault((loop, mode), sampler)
        return self.samplers[loop, mode]

    def clear(self) -> None:
        for replica in self.replicas:
            replica.journal.clear()
        for sampler in list(self.samplers.values()):
            sampler.restart()
        self.held = None

    def complain(self, message: str) -> None:
        """Say something once now, and again in every report."""
        if message not in self.notices:
            self.notices.append(message)
            log.warning("layerclock: %s", message)

    def stop(self) -> None:
        """Record no more. A step that is under way is left out."""
        self.stopped = True
        self._channels.clear()
        self.drop_caches()

    def wait(self) -> None:
        """For the steps that a framework has dispatched, and that have yet to run."""

    def activity_writer(self) -> Callable[[int], None]:
        """For a framework whose steps run later than they are called, to record these in turn."""
        return partial(_core.write_to_each, self._channels, int(Signal.ACTIVITY))

    def advice(self) -> str:
        """What to do if nothing at all was recorded."""
        return "Train or call it first."

    def caveats(self) -> list[str]:
        """Notes for every report."""
        return []

    def with_training_memory(
        self, holders: dict[Hashable, tuple[LayerNode, Memory]]
    ) -> Iterable[tuple[LayerNode, Memory]]:
        """Add the optimizer's state to each weight, and correct the size of its gradient."""
        return holders.values()

    def probe(self, profile: Profile) -> Probe | None:
        """For the roofline of the device that ran these steps."""
        return None

    def drop_caches(self) -> None:
        """Forget what a framework has worked out from the replicas, or from `stopped`."""

    def _roofline(
        self, may_measure: bool, profile: Profile, dtypes: Sequence[str]
    ) -> Roofline | None:
        try:
            probe = self.probe(profile)
            return roofline_of(probe, dtypes, profile.execution, may_measure) if probe else None
        except Exception as error:  # as when the model has left the device no memory
            log.warning("layerclock: the roofline could not be measured: %r", error)
            return None

    def _unmatched_patterns(self) -> list[str]:
        """A model that is not built may still get the layers."""
        is_built = self.selection.patterns and self._anatomy.is_built(self.model())
        return self.selection.complaints(self.tree.depths()) if is_built else []
