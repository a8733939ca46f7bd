"""Decide which calls of a model are counted, and where each count ends."""

from __future__ import annotations

import functools
import math
import time
from collections import Counter as Multiset
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any, Concatenate, ParamSpec

import torch

from layerclock import _core
from layerclock._analysis.ledger import Count, Tally
from layerclock._errors import log
from layerclock._frameworks.torch import anatomy, node_observer, private_torch
from layerclock._frameworks.torch.costs.op_log import TooManyOpsError, op_log
from layerclock._frameworks.torch.costs.recording import Recording
from layerclock._frameworks.torch.costs.training_memory import TrainingMemory
from layerclock._model.records import Shape
from layerclock._runtime.layer_node import LayerNode
from layerclock._runtime.positions import Position
from layerclock._runtime.scopes import Kind, Scope
from layerclock._runtime.session import Session
from layerclock._runtime.tracker import ThreadTracker

Parameters = ParamSpec("Parameters")

_MOST_REPEATS = 3  # of a call whose backward pass may never come
_MOST_PASSES = 8  # backward passes of other models, as a GAN's critic has
_MOST_ATTEMPTS = 3  # at one kind of step
_MOST_CHANGES = 64  # of the weights, after which they are taken to change all the time
_LOOK_BUDGET = 0.001  # of the time, for looking whether weights have been frozen or replaced
_NO_OBSERVER = (
    "FLOPs and saved tensors are not counted, as that needs the node observer. "
    "`layerclock build` says why it cannot be compiled."
)
_UNLISTED = (
    "FLOPs and saved tensors are not counted in compiled code that has no markers. To get them, "
    "run the first step uncompiled, as under torch.compiler.set_stance('force_eager')."
)
_COUNTED_UNCOMPILED = (
    "Work and saved tensors were counted in an uncompiled step. Compiled code may move and save "
    "fewer bytes."
)


def _contained(
    method: Callable[Concatenate[Counter, Parameters], None],
) -> Callable[Concatenate[Counter, Parameters], None]:
    """A fault in counting costs only the count."""

    @functools.wraps(method)
    def call(counter: Counter, /, *args: Parameters.args, **kwargs: Parameters.kwargs) -> None:
        try:
            method(counter, *args, **kwargs)
        except Exception as error:
            counter.give_up(error)

    return call


@dataclass
class _Attempt:
    """A count under way."""

    recording: Recording
    tracker: ThreadTracker
    kind: Hashable
    shape: Shape | None
    warm_ups: int  # the journal's, if nothing but counting adds to them
    earlier_calls: int  # of the model without gradients, since the batch was fetched
    has_gradients: bool = False
    has_had_backward: bool = False
    repeats: int = 0
    passes: int = 0  # backward, be they of this model or not


class Counter:
    """A count runs from the first call of the model in a step to the end of its backward pass."""

    def __init__(self, session: Session, memory: TrainingMemory) -> None:
        self.session, self._memory = session, memory
        self._attempt: _Attempt | None = None
        self._failures: Multiset[Hashable] = Multiset()
        self._generation = self._counted_generation = 0  # a new one makes all counts out of date
        self._ended_early = False  # a count, before a backward pass that may still come
        self._retries = 0
        self._saw_compiled = self._saw_unlisted = self._has_lost_compiler = False
        self._weights: Hashable = None
        self._next_look, self._changes = 0.0, 0
        self._last_inference: Count | None = None
        # Of the step under way, be it counted or not:
        self._called: set[LayerNode] = set()
        self.batch_shape: Shape | None = None
        self._may_train = self._has_fetched = False
        self._calls_without_gradients = 0

    def notes(self) -> list[str]:
        if not node_observer.is_available():
            return [_NO_OBSERVER]
        executions = {each.execution for each in self.session.counts.all()}
        if self._saw_compiled and executions == {"eager"}:
            return [_COUNTED_UNCOMPILED]
        return [_UNLISTED] if self._saw_unlisted else []

    def is_counting(self, tracker: ThreadTracker) -> bool:
        return self._attempt is not None and self._attempt.tracker is tracker

    @property
    def recording(self) -> Recording | None:
        return self._attempt.recording if self._attempt else None

    def saved_now(self) -> dict[int | None, int]:
        """By row. In a step that is not counted, as in the last that was, for this batch."""
        if self._attempt:
            return self._attempt.recording.held_so_far()
        last = next((x for x in reversed(self.session.counts.all()) if x.saved), None)
        if last is None:
            return {}
        now, then = (math.prod(filter(None, x or ())) for x in (self.batch_shape, last.batch_shape))
        return {row: size * now // then for row, size in last.saved.items()}

    @_contained
    def moved(
        self,
        tracker: ThreadTracker,
        old: Position | None,
        new: Position | None,
        entered: Scope | None,
    ) -> None:
        if self._attempt and tracker is not self._attempt.tracker:
            if op_log.is_open_for(self):
                return
            self._attempt = None  # its thread has ended
        if self._attempt is None:
            op_log.close(self)  # in case Ctrl-C struck as a count began
        caller = new.attribution.caller if new else None
        was_in_model = old is not None and old.attribution.caller is not None
        if entered is None or new is None:
            if _is_in_block(old) and not _is_in_block(new):
                self.end_step()
            elif was_in_model and caller is None and self._is_lone_inference(old):
                self._finish()
                self._called.clear()
        elif entered.kind is Kind.PHASE:
            if entered.in_own_loop and entered.phase == "data":
                self.end_step()
                self._has_fetched = True
        elif entered.kind is Kind.LAYER and caller and not (was_in_model or entered.recomputed):
            self._begin_call(tracker, new, caller, entered)
        if self._attempt:
            self._attempt.recording.move(new, entered)

    def note_slowed(self) -> None:
        """The step under way has been called warm-up only because the op log slows it."""
        if self._attempt:
            self._attempt.warm_ups += 1

    @_contained
    def begin_backward(self, gradients: Iterable[Any]) -> None:
        if self._attempt and op_log.is_watching:
            self._attempt.recording.begin_backward(gradients)

    @_contained
    def end_backward(self, at: Position | None, keeps_graph: bool) -> None:
        if attempt := self._attempt:
            attempt.has_had_backward = attempt.recording.has_backward
            attempt.passes += 1
            if keeps_graph if attempt.has_had_backward else attempt.passes < _MOST_PASSES:
                return
        elif self._ended_early and self._retries < _MOST_ATTEMPTS:
            self._retries, self._ended_early = self._retries + 1, False
        if not _is_in_block(at):
            self.end_step()

    @_contained
    def end_step(self) -> None:
        self._finish()
        self._called.clear()
        self._may_train = self._has_fetched = False
        self._calls_without_gradients = 0

    @_contained
    def finish_for_report(self) -> None:
        """No backward pass has come. Inside a step, it still may."""
        if self._attempt and not self._attempt.tracker.positions:
            self._finish()

    def note_compiled(self) -> None:
        """From now on, steps are of another kind than those that were counted uncompiled."""
        self._saw_compiled = True

    def note_compiling(self) -> None:
        """The compiler runs ops of its own, so the next step is counted instead."""
        self.abandon()

    def note_lost_compiler(self) -> None:
        """Compiled code may now run unnoticed in any step."""
        self._has_lost_compiler = True
        self.note_unlisted_code()

    def note_unlisted_code(self) -> None:
        """Compiled kernels are no ops, so without a table of them the figures would be too low."""
        self._saw_unlisted = True
        if self._attempt:
            self._failures[self._attempt.kind] = _MOST_ATTEMPTS
            self.abandon()

    def start_again(self) -> None:
        """The model may have changed. The old counts stay until there is a new one."""
        self._generation += 1
        self._retries, self._saw_compiled = 0, False
        self._saw_unlisted = self._has_lost_compiler
        self._weights, self._next_look = None, 0.0
        self._failures.clear()

    def abandon(self) -> None:
        self._attempt = None
        op_log.close(self)

    def abandon_step(self) -> None:
        """An exception has ended it."""
        self.abandon()
        self.end_step()

    def give_up(self, error: Exception) -> None:
        log.debug("layerclock: a step was not counted", exc_info=error)
        if self._attempt:
            self._failures[self._attempt.kind] = _MOST_ATTEMPTS
        self.abandon()
        is_long = isinstance(error, TooManyOpsError)
        cause = "it has too many ops" if is_long else f"of an internal error ({error!r})"
        self.session.complain(f"A step's work was not counted, because {cause}.")

    def _is_lone_inference(self, at: Position | None) -> bool:
        """A call of the whole model that no backward pass can follow is a step by itself."""
        owner = at.owner if at else None
        is_call = owner and owner.kind is Kind.LAYER and owner.subject == self.session.model
        has_gradients = self._may_train or (self._attempt and self._attempt.has_gradients)
        is_lone = bool(is_call and not has_gradients and not torch.is_grad_enabled())
        self._calls_without_gradients += is_lone
        return is_lone

    def _begin_call(
        self, tracker: ThreadTracker, at: Position, node: LayerNode, scope: Scope
    ) -> None:
        has_gradients, model = torch.is_grad_enabled(), self.session.model()
        is_training = bool(getattr(model, "training", True))
        if node in self._called and not _is_in_block(at):
            if not (self._may_train and (is_training or self._retries)):
                self._finish()
                self._called.clear()
                self._may_train = False
            elif attempt := self._attempt:
                attempt.repeats += 1
                is_late = attempt.repeats > _MOST_REPEATS * 16**self._retries
                if attempt.has_had_backward or is_late:
                    self._finish()
        if not self._called and at.owner:
            self._look_at_weights(model)
            # Decoding one token at a time is no smaller version of reading a prompt.
            is_decoding = (shape := scope.input_shape) is not None and shape[1:2] == (1,)
            kind = node, at.owner.mode, has_gradients, is_training, is_decoding, self._saw_compiled
            self._start(tracker, (kind, self._generation, self._retries * has_gradients), at, shape)
        self._called.add(node)
        self._may_train |= has_gradients and is_training
        if self._attempt:
            self._attempt.has_gradients |= has_gradients

    def _look_at_weights(self, model: Any) -> None:
        if (start := time.monotonic()) >= self._next_look:
            weights = [(id(x), x.requires_grad, x.dtype) for x in anatomy.weights_of(model)]
            self._next_look = start + (time.monotonic() - start) / _LOOK_BUDGET
            if self._weights not in (None, found := hash(tuple(weights))):
                self._changes += 1
                self._generation += self._changes <= _MOST_CHANGES
            self._weights = found

    def _start(
        self, tracker: ThreadTracker, kind: Hashable, at: Position, shape: Shape | None
    ) -> None:
        session = self.session
        if self._attempt or self._has_lost_compiler or not session.counts.wants(kind, shape):
            return
        can_count = node_observer.is_available() and not private_torch.is_in_backward_pass()
        if can_count and self._failures[kind] < _MOST_ATTEMPTS and op_log.open(self):
            recording = Recording(session, at.owner.mode if at.owner else None, shape)
            earlier = self._calls_without_gradients * self._has_fetched
            self._attempt = _Attempt(
                recording, tracker, kind, shape, session.journal.warm_ups, earlier
            )

    def _finish(self) -> None:
        if (attempt := self._attempt) is None or not op_log.is_watching:
            return
        try:
            if attempt.warm_ups == self.session.journal.warm_ups:
                add = functools.partial(self._add, attempt)
                attempt.tracker.in_a_break(functools.partial(_core.run_as_pause, add))
            else:  # layers were built in it, and their initializers would count
                self._failures[attempt.kind] += 1
        except Exception:
            self._failures[attempt.kind] = _MOST_ATTEMPTS
            raise
        finally:
            self.abandon()

    def _add(self, attempt: _Attempt) -> None:
        start, counts = time.monotonic(), self.session.counts
        count = attempt.recording.close(joins_calls=self._has_fetched)
        self._memory.note_gradients(self.session.model())
        if attempt.has_gradients:
            self._ended_early = not count.has_backward
        if not count.has_backward:
            self._last_inference = count
        elif attempt.earlier_calls and self._last_inference:
            _include(count, self._last_inference, attempt.earlier_calls)
        if self._counted_generation != self._generation:
            self._counted_generation = self._generation
            counts.clear()
        counts.add(attempt.kind, attempt.shape, count, 2 * (time.monotonic() - start))


def _is_in_block(at: Position | None) -> bool:
    """The user or a trainer has said where this step ends."""
    return bool(at and at.owner and at.owner.kind in (Kind.RUN, Kind.STEP_BLOCK))


def _include(count: Count, other: Count, times: int) -> None:
    count.calls.update({row: calls * times for row, calls in other.calls.items()})
    for where, part in other.tallies.items():
        tally = count.tallies.setdefault(where, Tally())
        tally.flops.update({dtype: flops * times for dtype, flops in part.flops.items()})
        tally.bytes += part.bytes * times
        tally.traffic += part.traffic * times
        tally.ops += part.ops * times
        tally.uncounted |= part.uncounted
