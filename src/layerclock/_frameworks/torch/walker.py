"""Follow one thread through one model's steps, and write a record at each move."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar

import torch

from layerclock import _core
from layerclock._analysis import journal
from layerclock._errors import LayerclockError
from layerclock._frameworks.torch import anatomy, gpus
from layerclock._frameworks.torch.spots import Spot
from layerclock._frameworks.torch.trail import Mark, Trail
from layerclock._model.records import Mode, Payer, Phase, Shape, Signal, run_tag
from layerclock._runtime.sampling import Sampler, stopwatch_tag
from layerclock._runtime.selection import Selection
from layerclock._runtime.session import Recording
from layerclock._runtime.streams import SharedStream

if TYPE_CHECKING:
    from layerclock._frameworks.concrete.runs import Runs

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_calls = itertools.count()
REGION_CALL = 0


class _Own(threading.local):
    """What each thread has for one session."""

    walker: Walker | None = None

    def __init__(self) -> None:
        self.trail = Trail()  # a GPU's backward pass moves the walker on the engine's thread


class Session(Recording):
    def __init__(self, model: Any, selection: Selection) -> None:
        super().__init__(model, selection, anatomy)
        self.top = Spot(self, Payer("other"))
        self.own = _Own()
        self.calls = 0
        self.in_step: set[Walker] = set()  # of all threads
        self.encrypted: Runs | None = None  # once Concrete ML has compiled the model
        self.waits_for_ranks = isinstance(model, torch.nn.parallel.DistributedDataParallel)

    def walker(self) -> Walker:
        if self.own.walker is None:
            self.own.walker = Walker(self)
        return self.own.walker


class _Thread(threading.local):
    walkers: tuple[Walker, ...] = ()  # those that are in a step, timed or not
    last_session: int | None = None  # the id of the model that was called last

    def __init__(self) -> None:
        self.thread_id = journal.new_thread_id()


sessions: dict[int, Session] = {}  # by the id of the model
thread = _Thread()


def guarded(
    method: Callable[Concatenate[Walker, Parameters], Result],
) -> Callable[Concatenate[Walker, Parameters], Result | None]:
    @functools.wraps(method)
    def call(walker: Walker, /, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Any:
        try:
            return None if walker.session.stopped else method(walker, *args, **kwargs)
        except Exception as error:
            walker.session.stop_after(error)
            return None

    return call


class Walker:
    def __init__(self, session: Session) -> None:
        self.session, self.thread_id = session, thread.thread_id
        self.spot: Spot | None = None  # None outside steps, and in those that are not timed
        self.call: int | None = None  # as in `Mark`
        self.device: int | None = None
        self.in_run = self.has_own_phases = False
        self._held: set[SharedStream] = set()
        self._lap: tuple[Sampler, bool, bool] | None = None  # and if it is timed, and measured
        self._skipping = False

    # A run is a step whose ends are known: a block of `layerclock.step()`, or fastai's batch.

    def begin_run(
        self, mode: Mode | None, phase: Phase = "other", has_own_phases: bool = True
    ) -> None:
        """Without `has_own_phases`, the caller says when the optimizer runs."""
        self._join()
        self.in_run, self.has_own_phases = True, has_own_phases
        self._open_run(mode, phase)

    def end_run(self, mode: Mode | None, failed: bool) -> None:
        ending = [(Signal.STEP_END, run_tag(mode)), (Signal.RUN_END, 0)]
        self.in_run = False
        self.leave([(Signal.ABORT, 0)] if failed else ending, failed)

    @guarded
    def _open_run(self, mode: Mode | None, phase: Phase) -> None:
        if self._take_turn("run", mode, None):
            self.move(self.session.top.in_phase(phase), [(Signal.RUN_BEGIN, run_tag(mode))])

    # Outside runs, a call of the model is a step, and a region joins the nearest call.

    def begin_call(self, batch: Any) -> None:
        self._join()
        self._open_call(batch)

    @guarded
    def _open_call(self, batch: Any) -> None:
        mode: Mode = "train" if torch.is_grad_enabled() else "predict"
        self._skipping = not self._take_turn("call", mode, batch)
        if self._skipping:
            self.follow_to("other")  # out of any region
            self.session.journal.signal(Signal.SKIP_BEGIN, self.thread_id)
            return
        self.spot, self.call = self.session.top, next(_calls) % (2**31 - 1) + 1
        self._write(self._stamps([(Signal.CALL_BEGIN, self.call)]))

    def begin_region(self, spot: Spot) -> None:
        self._join()
        self.call = REGION_CALL
        self.move(spot, [(Signal.REGION, 0)])

    def begin_backward(self) -> None:
        self._join()

    def passed_backward(self) -> None:
        """A region that comes after this belongs to the next step, which may be timed."""
        if self._skipping:
            self._skipping = False
            self.session.journal.signal(Signal.SKIP_END, self.thread_id)

    def pause(self, failed: bool) -> None:
        self.leave([(Signal.ABORT if failed else Signal.PAUSE, 0)], failed)

    # Moves

    @guarded
    def enter(self, module: Any, batch: Any) -> Spot | None:
        """Return the spot to come back to, if there was a move."""
        outer = self.spot
        inner = outer.in_module(module) if outer else None
        if inner is None:
            return None
        is_root = inner.caller is self.session.tree.root
        self._go(inner, inner.starting_with(shape_of(batch)) if is_root else inner.entering)
        return outer

    @guarded
    def exit(self, outer: Spot, output: Any) -> None:
        if self.spot is None:
            return
        if output is not None and (branch := self.spot.caller) and not self.spot.payer.backward:
            branch.saw_output(output_shape_of(output))
        if (gpu := gpus.gpu_that_made(tensors_in(output))) is not None:  # the marker closes that
            self.device = gpu
        self._go(outer, outer.staying)

    @guarded
    def move(
        self, spot: Spot, signals: Sequence[tuple[int, int]] = (), entering: bool = False
    ) -> None:
        self._go(spot, [*self._stamps(signals), *(spot.entering if entering else spot.staying)])

    @guarded
    def follow(self, mark: Mark | None) -> None:
        """An autograd node that was made at `mark` is about to run."""
        if mark is None or not (self.in_run or mark.call is not None):
            self.follow_to("backward")
            return
        spot = mark.spot.mirrored()
        if not self.in_run and (mark.call != self.call or self.spot is None):
            joining = (Signal.CALL_RESUME, mark.call) if mark.call else (Signal.REGION, 1)
            self.device = mark.device if self.spot is None else self.device
            self.call = mark.call
            self.move(spot, [joining])
        elif spot is not self.spot:
            self._go(spot, spot.staying)
        self.device = mark.device

    def go_back(self, spot: Spot, call: int | None) -> None:
        """To where it was when a backward pass began."""
        if self.in_run:
            self.move(spot)
        elif spot.payer.backward:  # a pass within a pass, as a checkpoint runs
            self.follow(Mark(spot, call, self.device))
        else:
            self.begin_region(spot)

    @guarded
    def follow_to(self, phase: Phase) -> None:
        """What comes now in a backward pass is no layer's. Only a run has a place for it."""
        if self.in_run:
            if (spot := self.session.top.in_phase(phase)) is not self.spot:
                self._go(spot, spot.staying)
        elif self.spot is not None:
            self._write(self._stamps([(Signal.PAUSE, 0)]))
            self.spot = None
            self.session.own.trail.add(None, None, self.device)

    def leave(self, signals: Sequence[tuple[int, int]], failed: bool) -> None:
        try:
            self._close(signals, failed)
        finally:
            self.spot = self.call = self._lap = None
            thread.walkers = tuple(each for each in thread.walkers if each is not self)
            self.session.in_step.discard(self)
            while self._held:
                self._held.pop().release(self.thread_id)

    def _join(self) -> None:
        if self not in thread.walkers:
            thread.walkers += (self,)
            self.session.in_step.add(self)

    def _go(self, spot: Spot, stamps: Sequence[int]) -> None:
        self.spot = spot
        self.session.own.trail.add(spot, self.call, self.device)
        self._write(stamps)

    @guarded
    def _close(self, signals: Sequence[tuple[int, int]], failed: bool) -> None:
        if self.spot is not None:
            self._write(self._stamps(signals))
            self.session.own.trail.add(None, None, self.device)
        if self._lap is not None:
            sampler, timed, measured = self._lap
            if failed and timed:
                sampler.repeat()
            elif measured and not failed:
                self._write(
                    self._stamps([(Signal.STOPWATCH_STOP, stopwatch_tag(sampler.loop, timed))])
                )
        journal.collect_if_due()

    def _take_turn(self, loop: str, mode: Mode | None, batch: Any) -> bool:
        """Find the step's device, and say whether the step is timed."""
        session = self.session
        try:
            self.device = gpus.home_of(session.tree.root.layer(), batch)
        except LayerclockError as error:
            session.complain(f"Some steps are not timed. {error}")
            return False
        if session.selection.every == 1:
            return True
        if (sampler := session.samplers.get((loop, mode))) is None:
            session.add_sampler(loop, mode)
            return True  # it is warm-up
        timed, measured = sampler.next()
        self._lap = sampler, timed, measured
        if measured:
            self._write(
                self._stamps([(Signal.STOPWATCH_START, stopwatch_tag(sampler.loop, timed))])
            )
        return timed

    def _stamps(self, signals: Sequence[tuple[int, int]]) -> list[int]:
        return [each for pair in signals for each in (self.session.journal.channel, *pair)]

    def _write(self, stamps: Sequence[int]) -> None:
        if self.device is None:
            _core.write(stamps, self.thread_id)
            return
        stream = gpus.current_stream(self.device)
        if stream not in self._held:
            self._held.add(stream)
            stream.hold(self.thread_id)
        _core.write(stamps, self.thread_id, stream.stream)


def shape_of(value: Any) -> Shape | None:
    is_plain = isinstance(value, torch.Tensor) and not value.is_nested
    return tuple(map(int, value.shape)) if is_plain else None


def output_shape_of(output: Any) -> Any:
    if isinstance(output, torch.Tensor):
        return shape_of(output)
    shapes = tuple(map(shape_of, tensors_in(output)))
    return shapes[0] if len(shapes) == 1 else shapes or None


def tensors_in(value: Any, depth: int = 3) -> list[Any]:
    if isinstance(value, torch.Tensor):
        return [value]
    if dataclasses.is_dataclass(value) and not isinstance(value, dict | type):
        value = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    parts = value.values() if isinstance(value, dict) else value
    if not (depth and isinstance(value, dict | list | tuple)):
        return []
    return [each for part in parts for each in tensors_in(part, depth - 1)]
