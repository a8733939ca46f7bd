"""With `every`, decide whether the step that starts now is timed, and measure it as a whole."""

from __future__ import annotations

from collections.abc import Hashable, Iterable

from layerclock import _core
from layerclock._frameworks.tensorflow import gpus, private_tf
from layerclock._frameworks.tensorflow.hooks.trackers import EagerTracker
from layerclock._frameworks.tensorflow.session import Session, Track, guarded
from layerclock._model.records import Mode, Signal
from layerclock._runtime.sampling import stopwatch_tag


class Turn:
    """One step of one model, between `begin` and `end`."""

    __slots__ = ("_lap", "_sampler", "_session", "_stream", "_tracker", "_warm_ups", "timed")

    def __init__(
        self, session: Session, tracker: EagerTracker, loop: Hashable, mode: Mode | None
    ) -> None:
        """Each `loop`, such as a step function, has its steps counted apart."""
        self._warm_ups = session.journal.warm_ups
        if (sampler := session.samplers.get((loop, mode))) is None:
            self._warm_ups = -1  # the first step is warm-up in any case
            sampler = session.add_sampler(loop, mode)
        self._sampler = sampler
        self._session, self._tracker = session, tracker
        self.timed, lap = self._sampler.next()
        # Where markers stay in the untimed steps, comparing the two would hide their cost.
        self._lap = (
            stopwatch_tag(sampler.loop, self.timed) if lap and not session.has_seeded_ops else None
        )
        self._stream: int | None = None

    def begin(self) -> None:
        if self._lap is not None:
            self._stream = _stream_of(self._session.tracks[0], self._tracker)
            self._write(Signal.STOPWATCH_START)

    def end(self, failed: bool) -> None:
        if failed or self._session.journal.warm_ups != self._warm_ups:
            if self.timed:
                self._sampler.repeat()
        elif self._lap is not None:
            self._write(Signal.STOPWATCH_STOP)

    def _write(self, signal: Signal) -> None:
        if self._lap is not None and self._stream is not None:
            stamp = (self._session.journal.channel, signal, self._lap)
            _core.write(stamp, self._tracker.thread_id, self._stream)


@guarded
def _stream_of(track: Track, tracker: EagerTracker) -> int:
    gpu = gpus.home_of(track) if tracker.gpu_pen else None
    return gpu.stream if gpu else 0


class Turns:
    """The turns of all the models that start a step of the user's own loop here."""

    def __init__(
        self, sessions: Iterable[Session], tracker: EagerTracker, loop: Hashable, mode: Mode | None
    ) -> None:
        self._turns = {s: Turn(s, tracker, loop, mode) for s in sessions if needs_turn(s, tracker)}
        self._tracker = tracker
        self.untimed = tuple(s for s, turn in self._turns.items() if not turn.timed)

    def begin(self) -> None:
        for session, turn in self._turns.items():
            if turn.timed:
                self._tracker.skipping.discard(session)
            else:
                self._tracker.skipping.add(session)
                signal_skip(session, self._tracker, Signal.SKIP_BEGIN)
            turn.begin()

    def end(self, failed: bool) -> None:
        for turn in self._turns.values():
            turn.end(failed)
        self._tracker.collect_if_between_steps()


def needs_turn(session: Session, tracker: EagerTracker) -> bool:
    """False within a step of the model, as it has been decided whether that is timed."""
    if session.selection.every == 1:
        return False
    for scope in tracker.group.stack:
        if session in scope.untimed:
            return False
    position = tracker.positions.get(session.tracks[0])
    return position is None or not position.in_step


def mode_by_tape() -> Mode:
    return "train" if private_tf.tape_is_active() else "predict"


def signal_skip(session: Session, tracker: EagerTracker, signal: Signal) -> None:
    for track in session.tracks:
        track.journal.signal(signal, tracker.thread_id)


def passed_backward(tracker: EagerTracker) -> None:
    """A region that comes after this belongs to the next step, which may be timed."""
    for session in tracker.skipping:
        signal_skip(session, tracker, Signal.SKIP_END)
