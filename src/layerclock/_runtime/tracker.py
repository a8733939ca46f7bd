"""Follow one thread through the steps of all models, and write a record at each move."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from time import monotonic
from typing import Any

from layerclock import _core
from layerclock._analysis.collector import collector
from layerclock._model.records import Signal, run_tag
from layerclock._runtime.chores import chores
from layerclock._runtime.positions import Positions
from layerclock._runtime.registry import guarded, stop_timing
from layerclock._runtime.scopes import Scope
from layerclock._runtime.session import Replica, Session
from layerclock._runtime.stamps import Stamps, stamps_for_move
from layerclock._runtime.streams import SharedStream


class ThreadTracker:
    """For code that runs op by op. A framework adds how to find its GPUs in a subclass."""

    def __init__(self) -> None:
        self.thread_id = collector.new_thread_id()
        self.positions: Positions = {}
        self.gpus: dict[Replica, Any] = {}  # where their next markers go; replaced, never changed
        self.skipping: weakref.WeakSet[Session] = weakref.WeakSet()  # their last call is untimed
        self.last_model: weakref.ref[Any] | None = None
        self.open_scopes: list[Any] = []  # each `OpenScope` that it is inside
        self.untimed: tuple[Session, ...] = ()  # the sessions that those leave out
        self._held: set[SharedStream] = set()

    def leaves_out(self, session: Session) -> bool:
        """Whether the thread is in a step of this model that `every` does not time."""
        return session in self.untimed

    def stream_of(self, replica: Replica) -> SharedStream | None:
        """None where the replica runs on the CPU."""
        return None

    @guarded
    def move_to(self, new: Positions, entered: Scope | None = None, failed: bool = False) -> None:
        try:
            stamps = stamps_for_move(self.positions, new, entered, failed)
        except Exception as error:
            stamps = {}
            stop_timing(error)
        self.record(new, stamps)

    def record(self, new: Positions, stamps: Stamps) -> None:
        """Make a move whose stamps are known."""
        self.positions = new
        try:
            if self.gpus:
                self._record_on_gpus(stamps)
            else:
                for replica, own in stamps.items():
                    self.write(replica, own)
            if _core.position() > collector.urgent_at:
                self._collect_in_a_break()
        except Exception as error:
            stop_timing(error)

    def write(self, replica: Replica, stamps: Sequence[int], stream: int = 0) -> None:
        _core.write(stamps, self.thread_id, stream)

    def remember_layer(self, outer: Positions, scope: Scope) -> None:
        """`scope` has just been entered. A framework may learn to repeat that move faster."""

    def follow_to_gpu(self, gpu: Any) -> None:
        """The next marker closes work that ran there. Replicas keep to their own devices."""
        alone = (each for each in self.positions if len(each.session.replicas) == 1)
        if moved := {each: gpu for each in alone if self.gpus.get(each) != gpu}:
            self.gpus = self.gpus | moved

    @guarded
    def collect_if_between_steps(self) -> None:
        """Empty the recorder before it fills up and do the chores, where that delays no step."""
        is_due = collector.is_due() or monotonic() >= chores.due
        if is_due and not any(at.in_step for at in self.positions.values()):
            collector.collect_if_due()
            chores.run_due()
        elif _core.position() > collector.urgent_at:  # compiled functions have written them
            self._collect_in_a_break()

    def hold(self, stream: SharedStream) -> None:
        """Until the thread has no step left on any GPU."""
        if stream not in self._held:
            self._held.add(stream)
            stream.hold(self.thread_id)

    def release_if_idle(self) -> None:
        while self._held and not self.gpus:
            self._held.pop().release(self.thread_id)

    def in_a_break(self, work: Callable[[], object]) -> None:
        """Do some work of layerclock's own within a step, and charge its time to nobody."""
        pauses: Stamps = {}
        for replica, at in (positions := self.positions).items():
            if at.owner:
                tag = run_tag(at.owner.mode, at.owner.in_fit)
                pauses[replica] = replica.journal.channel, Signal.BREAK, tag
        self.record(positions, pauses)
        try:
            work()
        finally:
            self.record(positions, {each: positions[each].attribution.stamp for each in pauses})

    def _collect_in_a_break(self) -> None:
        """A long step would overflow the recorder."""
        collector.put_off()
        self.in_a_break(collector.collect_if_due)

    def _record_on_gpus(self, stamps: Stamps) -> None:
        try:
            for replica, own in stamps.items():
                if stream := self.stream_of(replica) if replica in self.gpus else None:
                    self.hold(stream)
                self.write(replica, own, stream.number if stream else 0)
        finally:
            if not self.gpus.keys() <= self.positions.keys():
                self.gpus = {each: gpu for each, gpu in self.gpus.items() if each in self.positions}
                self.release_if_idle()
