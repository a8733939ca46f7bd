"""With `every`, decide whether the step that starts now is timed, and measure it as a whole."""

from __future__ import annotations

from collections.abc import Hashable, Iterable

from layerclock._analysis.overhead import stopwatch_tag
from layerclock._model.activity import Task
from layerclock._model.records import Mode, Signal
from layerclock._runtime.registry import guarded, stop_timing
from layerclock._runtime.scopes import Kind, Scope
from layerclock._runtime.session import Session
from layerclock._runtime.tracker import ThreadTracker

_MOST_HELD_CALLS = 1024  # in case no update comes any more


class SampledStep:
    """One step of one model, from its making until `end`."""

    def __init__(
        self,
        tracker: ThreadTracker,
        session: Session,
        loop: Hashable,
        mode: Mode | None,
        steps: int,
    ) -> None:
        """`steps` is how many it counts as if it is not timed."""
        self._tracker, self._session = tracker, session
        self._warm_ups = session.journal.warm_ups
        if (loop, mode) not in session.samplers:
            self._warm_ups = -1  # the first step is warm-up in any case
        self._sampler = session.sampler_for(loop, mode)
        is_held = mode == "train" and session.follows_updates
        timed, calls = session.held if is_held and session.held else (False, 0)
        if 0 < calls < _MOST_HELD_CALLS:  # its gradients add to those of the call before
            self.timed, measured, steps = timed, False, 0
        else:
            self.timed, measured = (False, False) if session.paused else self._sampler.next()
        if is_held:
            session.held = self.timed, calls % _MOST_HELD_CALLS + 1
        if self.timed:
            tracker.skipping.discard(session)
            session.awaits_backward |= mode == "train"
            session.activities.end_untimed()
        else:
            tracker.skipping.add(session)
            _signal(session, tracker, Signal.SKIP_BEGIN)
            session.activities.begin(self._task(mode), steps)
        self._awaits_backward = mode == "train" and session.activities.loop is None
        self._stream: int | None = None  # of the stopwatch, if it runs
        if measured and session.can_measure_overhead:
            stream = tracker.stream_of(session.replicas[0])
            self._stream = stream.number if stream else 0
            self._press(Signal.STOPWATCH_START)

    @guarded
    def end(self, failed: bool, is_block: bool, is_trainers: bool) -> None:
        """Unless it is a step block or a trainer's step, its backward pass may be still to come."""
        if is_block and not self.timed:
            _signal(self._session, self._tracker, Signal.SKIP_END)
        if not self.timed and (is_block or is_trainers or failed or not self._awaits_backward):
            self._session.activities.end_untimed()
        if not failed and self._session.journal.warm_ups == self._warm_ups:
            self._press(Signal.STOPWATCH_STOP)
        elif self.timed:
            self._sampler.repeat()

    def _task(self, mode: Mode | None) -> Task:
        if mode in ("test", "predict") and self._session.activities.loop is None:
            return "untimed_inference"
        return "first_untimed" if self._sampler.has_left_out_one else "untimed"

    def _press(self, signal: Signal) -> None:
        if self._stream is not None:
            tag = stopwatch_tag(self._sampler.loop, self.timed)
            stamp = (self._session.journal.channel, signal, tag)
            self._tracker.write(self._session.replicas[0], stamp, self._stream)


class Sample:
    """Decides which of the `starting` models time the step that begins now. End it with the step.

    Those that do not are added to `scope.untimed`, so make it before entering `scope`. Each `loop`,
    such as a step function, has its steps counted apart.
    """

    def __init__(
        self,
        tracker: ThreadTracker,
        scope: Scope,
        starting: Iterable[Session],
        loop: Hashable,
        mode: Mode | None,
        trainer_steps: int | None = None,
    ) -> None:
        """`trainer_steps` is the number of steps in a call of a trainer's step function."""
        self._tracker = tracker
        self._is_block = scope.kind is Kind.STEP_BLOCK
        self._is_trainers = trainer_steps is not None
        self._steps: list[SampledStep] = []
        if scope.recomputed:  # it belongs to the last call, and is timed if that was
            scope.untimed += tuple(tracker.skipping)
            return
        try:
            for session in [each for each in starting if is_undecided(each, tracker)]:
                # Parts that are called once in each step are then all timed in the same steps.
                part = session.tree.node_of(scope.subject()) if scope.subject else None
                is_first = session.first_callers.setdefault((loop, mode), part) is part
                steps = (trainer_steps or 1) * is_first
                step = SampledStep(tracker, session, (loop, part) if part else loop, mode, steps)
                self._steps.append(step)
                scope.untimed += () if step.timed else (session,)
        except Exception as error:
            stop_timing(error)

    def end(self, failed: bool) -> None:
        for step in self._steps:
            step.end(failed, self._is_block, self._is_trainers)

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.end(failed=kind is not None)
        self._tracker.collect_if_between_steps()


def is_undecided(session: Session, tracker: ThreadTracker) -> bool:
    """False within a step of the model, as it has been decided whether that is timed."""
    if not session.leaves_steps_out or session.stopped or tracker.leaves_out(session):
        return False
    position = tracker.positions.get(session.replicas[0])
    return position is None or not position.in_step


@guarded
def passed_backward(tracker: ThreadTracker) -> None:
    """A region that comes after this belongs to the next step, which may be timed."""
    for session in [each for each in tracker.skipping if not each.stopped]:
        _signal(session, tracker, Signal.SKIP_END)
        if not (tracker.leaves_out(session) or session.follows_updates):
            session.activities.end_untimed()


@guarded
def updated(tracker: ThreadTracker, session: Session) -> None:
    """An optimizer in the user's own loop has updated the weights, which completes a step."""
    at = tracker.positions.get(session.replicas[0])
    if at and at.in_step:
        return
    session.follows_updates, session.held = True, None
    if at and at.owner:
        signal = session.journal.channel, Signal.UPDATE, 0
        tracker.record(tracker.positions, {at.replica: (*signal, *at.attribution.stamp)})
    if session in tracker.skipping:
        session.activities.end_untimed()


def _signal(session: Session, tracker: ThreadTracker, signal: Signal) -> None:
    for replica in session.replicas:
        tracker.write(replica, (replica.journal.channel, signal, 0))
