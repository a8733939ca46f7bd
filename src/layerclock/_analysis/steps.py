"""Cut one model's stream of records into steps."""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Literal, NamedTuple

import numpy as np

from layerclock._analysis.dropped import Dropped
from layerclock._analysis.intervals import Intervals, Records, join, placed, select
from layerclock._analysis.pauses import Pauses
from layerclock._analysis.shared_kernels import back_dated
from layerclock._model.records import Mode, Signal, read_run_tag

# A call of the model waits for its backward pass only while the waiting calls stay within these.
MAX_WAITING_CALLS = 2048
MAX_WAITING_RECORDS = 2**19
# Beyond this, a step keeps only a sum for each payer, so a step of any length takes little memory.
MAX_STEP_RECORDS = 2**15

_TAGGED = (Signal.RUN_END, Signal.BREAK)
_BEGINS = (
    Signal.RUN_BEGIN,
    Signal.CALL_BEGIN,
    Signal.CALL_RESUME,
    Signal.REGION,
    Signal.SKIP_BEGIN,
    Signal.PHASE,
    Signal.FETCH,
)
_UPDATES_WAITED = 4  # a call's backward pass may come after the update of another optimizer


@dataclass(eq=False)
class Step:
    """The records of a step, in pieces. A piece's last record only says when the piece ended."""

    mode: Mode | None  # None in the user's own loop, where the backward pass decides
    in_fit: bool = False
    pieces: list[Records] = field(default_factory=list)
    size: int = 0  # of the pieces
    sums: list[Intervals] = field(default_factory=list)  # of the earlier pieces of a long step
    warm_up: bool = False
    # If it is made of calls and their backward pass: each part that was called, None for the model.
    called: set[int | None] = field(default_factory=set)
    resumed: Counter[tuple[int, int]] = field(default_factory=Counter)  # by call
    past_forward: bool = False
    # In the user's own loop, what lies around the calls. `LoopSteps` puts them together.
    role: Literal["fetch", "phase", "untimed call", "loop"] | None = None
    thread: int = 0
    left_out: bool = False  # a trainer's fetch for a run that `every` does not time
    updated_at: int = 0  # when an optimizer updated the weights in it
    own: float = 0.0  # of a "loop": the seconds of `wall` that are layerclock's own
    # What `WallClock` has found.
    start: int = 0
    warm_up_start: int = 0  # that of its first piece for which something was compiled
    loop: Mode | None = None  # the trainer's loop that it ran in
    wall: float = 0.0  # the seconds in which no other step of the model ran
    gaps: list[dict[str, float]] = field(default_factory=list)  # before it, then between its pieces

    def extend(self, pieces: Sequence[Records], warm_up: bool, pauses: Pauses) -> None:
        self.pieces += pieces
        self.size += sum(map(len, pieces))
        self.warm_up |= warm_up
        if self.size > MAX_STEP_RECORDS:
            self.sums, self.pieces, self.size = [self.summed(pauses)], [], 0

    def summed(self, pauses: Pauses) -> Intervals:
        latest = [Intervals.of([self.pieces], pauses)] if self.pieces else []
        return Intervals.summed(self.sums + latest)


class Piece(NamedTuple):
    """When a piece of a step ran. On a GPU, it starts later than it was queued."""

    queued: int
    start: int
    end: int
    step: Step
    warm_up: bool


@dataclass
class _Thread:
    """Where one thread's records stand."""

    step: Step | None = None  # the step under way
    ended: Step | None = None  # a run's latest step, which also gets what is left of the run
    unread: Records | None = None  # the records since the last signal
    last_call: Step | None = None  # of the model, in the user's own loop
    next_step: Step | None = None  # holds the regions that came before it
    fetch: Step | None = None  # a trainer's, which waits for its run
    part: int | None = None  # of the call that is about to begin
    in_region: bool = False
    skipping: bool = False  # the last call is not timed, and has not had its backward pass


class StepCutter:
    """Takes records in batches of any size, and gives out steps once they are whole."""

    def __init__(self, dropped: Dropped, pauses: Pauses) -> None:
        self.dropped, self._pauses = dropped, pauses
        self._pieces: list[Piece] = []
        self._finished: list[Step] = []
        self._threads: dict[int, _Thread] = {}
        self._calls: dict[tuple[int, int], list[Step]] = {}  # by thread and tag, oldest first
        self._waiting: dict[Step, list[tuple[int, int]]] = {}  # the same calls, oldest first
        self._waiting_size = self._waiting_phases = 0
        self._updates: deque[Step] = deque()  # the latest, among those that wait
        self.has_updates = False
        self._warm_ups: deque[int] = deque(maxlen=2**14)
        self._last_warm_up_used = -1

    def feed(self, records: Records) -> tuple[list[Step], list[Piece]]:
        """Read more records, and return the steps and the pieces that they complete."""
        is_warm_up = records["code"] == Signal.WARM_UP
        if is_warm_up.any():
            self._warm_ups.extend(np.sort(records["time"][is_warm_up]).tolist())
            records = select(records, ~is_warm_up)
        for thread in np.unique(records["thread_id"]).tolist():
            self._read_thread(thread, select(records, records["thread_id"] == thread))
        self._limit_waiting()
        finished, self._finished = self._finished, []
        pieces, self._pieces = self._pieces, []
        return finished, pieces

    def lose(self, count: int) -> None:
        """Records are missing here, so no unfinished step can be trusted."""
        self.dropped.missing += count
        self._threads.clear()
        self.forget_waiting()

    def forget_waiting(self) -> None:
        """Forget the steps that have ended, and have not been given out."""
        for thread in self._threads.values():
            thread.ended = thread.fetch = None
        self._calls.clear()
        self._waiting.clear()
        self._updates.clear()
        self._waiting_size = self._waiting_phases = 0

    def waiting(self) -> list[Step]:
        """Calls of the model that are whole unless another backward pass is still to come."""
        under_way = {thread.step for thread in self._threads.values()}
        return [step for step in self._waiting if step not in under_way]

    @property
    def busy(self) -> bool:
        return bool(self._threads or self._waiting)

    @property
    def under_way(self) -> bool:
        return any(thread.step and not thread.in_region for thread in self._threads.values())

    def _read_thread(self, number: int, records: Records) -> None:
        thread = self._threads.pop(number, None) or _Thread()
        if thread.unread is not None:
            records = join([thread.unread, records])
        records = back_dated(records)
        (positions,) = np.nonzero(records["code"] < 0)
        signals, tags = (records[name][positions].tolist() for name in ("code", "tag"))
        times = records["time"]
        reached = np.maximum(placed(records), times) if records["stream"].any() else times
        # If a run's first records were overwritten, a later one says whether it is of a fit.
        ends = (tag for signal, tag in zip(signals, tags, strict=True) if signal in _TAGGED)
        in_fit = read_run_tag(next(ends, 0))[1]
        start = 0
        for end, signal, tag in zip(positions.tolist(), signals, tags, strict=True):
            if thread.step is not None and end > start:
                queued = times.item(start)
                warm_up = self._saw_warm_up(queued, times.item(end))
                thread.step.extend([records[start : end + 1]], warm_up, self._pauses)
                if signal != Signal.ABORT:
                    owner = (thread.ended if signal == Signal.RUN_END else None) or thread.step
                    piece = Piece(queued, reached.item(start), reached.item(end), owner, warm_up)
                    self._pieces.append(piece)
                if thread.in_region:
                    self.dropped.region_payers.add(int(records["code"][start]))
            if signal == Signal.PART:
                thread.part = tag
            elif signal == Signal.UPDATE:
                self._note_update(thread.step, times.item(end))
            elif signal != Signal.BREAK:
                self._obey(thread, signal, (number, tag), in_fit)
            start = end + 1
        thread.unread = records[start:] if thread.step else None
        goes_on = thread.step or thread.next_step or thread.skipping or thread.part is not None
        if goes_on or thread.fetch or thread.last_call in self._waiting:
            self._threads[number] = thread
        if len(self._threads) > 2 * MAX_WAITING_CALLS:  # threads come and go
            self._threads = {
                number: thread
                for number, thread in self._threads.items()
                if thread.step or thread.last_call in self._waiting
            }

    def _saw_warm_up(self, start: int, end: int) -> bool:
        """Whether something was compiled during this piece, or before it with no piece since."""
        if not self._warm_ups or self._warm_ups[-1] <= min(start, self._last_warm_up_used):
            return False
        index = bisect_right(self._warm_ups, end)
        if index == 0:
            return False
        latest = self._warm_ups[index - 1]
        unused = latest > self._last_warm_up_used
        self._last_warm_up_used = max(latest, self._last_warm_up_used)
        return unused or latest >= start

    def _obey(self, thread: _Thread, signal: int, key: tuple[int, int], in_fit: bool) -> None:
        step, ended, part = thread.step, thread.ended, thread.part
        # If Ctrl-C struck just as a step ended, the next begins with no end in between.
        is_cut_off = signal in _BEGINS and not (thread.in_region and signal == Signal.SKIP_BEGIN)
        aborted = step is not None and (signal == Signal.ABORT or is_cut_off)
        if aborted and step is thread.fetch:  # the trainer's data has run out
            aborted, thread.fetch = False, None
        self.dropped.aborted += aborted and not (step and step.role)  # as a loader that has run out
        thread.step = thread.ended = thread.part = None
        thread.in_region = signal == Signal.REGION
        if ended is not None:
            if signal == Signal.RUN_END and step is not None:
                ended.sums += step.sums
                ended.extend(step.pieces, step.warm_up, self._pauses)
            self._finished.append(ended)
        if step in self._waiting:
            self._waiting_size += step.size
            if aborted:
                self._stop_waiting(step)
        if aborted and not (step and step.role):
            thread.next_step = None

        if signal == Signal.RUN_BEGIN:
            mode, in_fit = read_run_tag(key[1])
            # Between a trainer's steps, a region's time is already that of the callbacks.
            before = thread.next_step if mode is None else self._take_fetch(thread, mode)
            thread.step = before or Step(mode)
            thread.step.in_fit = in_fit
            thread.last_call, thread.next_step, thread.skipping = None, None, False
        elif signal == Signal.FETCH:
            self._take_fetch(thread, None)
            thread.step = thread.fetch = Step(read_run_tag(key[1])[0])
        elif signal == Signal.STEP_END:
            thread.ended = step
            thread.step = Step(read_run_tag(key[1])[0], step.in_fit if step else in_fit)
        elif signal == Signal.CALL_BEGIN:
            thread.step = thread.last_call = self._begin_call(thread, key, part)
            thread.next_step, thread.skipping = None, False
        elif signal == Signal.CALL_RESUME:
            thread.step = self._resume_call(key)
        elif signal == Signal.REGION:
            thread.step = None if thread.skipping else self._host_of_region(thread, bool(key[1]))
        elif signal == Signal.SKIP_BEGIN:
            thread.last_call, thread.next_step, thread.skipping = None, None, True
            self._take_fetch(thread, None, left_out=True)
            if self._waiting_phases:
                self._begin_phase("untimed call", key[0])
        elif signal == Signal.PHASE:
            thread.step = self._begin_phase("fetch" if key[1] else "phase", key[0])
            thread.last_call = None if key[1] else thread.last_call
        elif signal == Signal.SKIP_END:
            thread.skipping = False

    def _take_fetch(
        self, thread: _Thread, mode: Mode | None, left_out: bool = False
    ) -> Step | None:
        """The fetch for a run of this mode. Any other is given out alone, as time between steps."""
        fetch, thread.fetch = thread.fetch, None
        if fetch is None or fetch.mode == mode:
            return fetch
        fetch.left_out = left_out
        self._finished.append(fetch)
        return None

    def _begin_phase(self, role: Literal["fetch", "phase", "untimed call"], thread: int) -> Step:
        """It waits in line with the calls, so that all are given out in order."""
        self._waiting[step := Step(mode=None, role=role, thread=thread)] = []
        self._waiting_phases += 1
        return step

    def _note_update(self, step: Step | None, time: int) -> None:
        """No backward pass comes for a call whose weights have long changed."""
        if step is None:
            return
        step.updated_at, self.has_updates = time, True
        self._updates.append(step)
        if (
            len(self._updates) > _UPDATES_WAITED
            and (old := self._updates.popleft()) in self._waiting
        ):
            under_way = {step, *(thread.step for thread in self._threads.values())}
            for each in list(takewhile(lambda x: x is not old, self._waiting)):
                if each.thread == old.thread and each not in under_way:
                    self._finished.append(self._stop_waiting(each))

    def _host_of_region(self, thread: _Thread, backward: bool) -> Step | None:
        """The call before a region, unless its backward pass is over: then the step after."""
        call = thread.last_call
        if call in self._waiting and (backward or not call.past_forward):
            call.past_forward |= backward
            self._waiting_size -= call.size
            return call
        thread.next_step = thread.next_step or Step(mode=None)
        return None if backward else thread.next_step

    def _begin_call(self, thread: _Thread, key: tuple[int, int], part: int | None) -> Step:
        """A traced call has one tag for all its runs. A backward pass ends those before it.

        A call joins the step before, unless that has had its backward pass or the same call.
        """
        earlier = self._calls.get(key, [])
        if earlier and earlier[-1].past_forward:
            self._finished += map(self._stop_waiting, list(earlier))
        step = thread.last_call
        is_open = step in self._waiting and not step.past_forward
        if step and is_open and part not in step.called:
            self._waiting_size -= step.size
        else:
            step = thread.next_step or Step(mode=None)
        step.called.add(part)
        step.thread = key[0]
        self._calls.setdefault(key, []).append(step)
        self._waiting.setdefault(step, []).append(key)
        return step

    def _resume_call(self, key: tuple[int, int]) -> Step | None:
        """Backward passes come in the reverse order of the calls that share a tag."""
        if key not in self._calls:
            self.dropped.late += 1
            return None
        step = min(reversed(self._calls[key]), key=lambda step: step.resumed[key])
        step.resumed[key] += 1
        step.past_forward = True
        self._waiting_size -= step.size
        return step

    def _limit_waiting(self) -> None:
        under_way = {thread.step for thread in self._threads.values()}
        while (
            len(self._waiting) - min(self._waiting_phases, MAX_WAITING_CALLS) > MAX_WAITING_CALLS
            or self._waiting_size > MAX_WAITING_RECORDS
        ):
            oldest = next((step for step in self._waiting if step not in under_way), None)
            if oldest is None:
                return
            self._finished.append(self._stop_waiting(oldest))

    def _stop_waiting(self, step: Step) -> Step:
        self._waiting_size -= step.size
        self._waiting_phases -= step.role is not None
        for key in self._waiting.pop(step):
            self._calls[key].remove(step)
            if not self._calls[key]:
                del self._calls[key]
        return step
