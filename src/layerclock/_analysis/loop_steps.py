"""Put the calls and phases of the user's own loop together into whole steps.

A training step runs from fetching a batch to the optimizer's update, however many batches add their
gradients up. A batch without a backward pass is a step of evaluation. A loop that shows neither a
fetch nor an update keeps a step for each call.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from layerclock._analysis.intervals import BRIDGE_TAG, Records, join
from layerclock._analysis.pauses import Pauses
from layerclock._analysis.steps import MAX_WAITING_CALLS, MAX_WAITING_RECORDS, Step
from layerclock._analysis.wall_clock import Gap, merge_gaps
from layerclock._model.records import Payer, Signal


class Tools(NamedTuple):
    payers: Sequence[Payer]
    number: Callable[[Payer], int]
    pauses: Pauses
    has_updates: bool  # some have been recorded, perhaps after these steps


class LoopSteps:
    """It takes steps in the order in which they began, and changes none of them."""

    def __init__(self) -> None:
        self._loops: dict[int, _Loop] = {}  # by thread

    def feed(self, steps: Iterable[Step], tools: Tools) -> list[Step]:
        whole: list[Step] = []
        for step in steps:
            if step.role or (step.called and (tools.has_updates or step.thread in self._loops)):
                self._loops.setdefault(step.thread, _Loop()).take(step, whole, tools)
            else:
                whole.append(step)
        return whole

    def finish(self, tools: Tools) -> list[Step]:
        whole: list[Step] = []
        while self._loops:
            self._loops.popitem()[1].finish(whole, tools)
        return whole


class _Loop:
    """Each method adds the steps that it completes to `out`."""

    def __init__(self) -> None:
        self._members: list[Step] = []  # of the training step under way
        self._batch: list[Step] = []  # since the last fetch. It may turn out to be evaluation.
        self._batch_has_call = self._batch_has_fetch = self._has_trained = False
        self._size = 0  # of both
        self._ends_at = 0  # once the weights are updated: the step's last record
        self._others_until = 0  # the last record of a step that came in between

    def take(self, step: Step, out: list[Step], tools: Tools) -> None:
        if step.role == "untimed call":
            self._skip(out, tools)
            return
        if not (step.pieces or step.sums):
            return
        if self._ends_at and step.role != "phase" and _first_time(step) >= self._ends_at:
            self._end_step(out, tools)
        if step.role == "fetch" and self._batch_has_call:
            self._end_batch(out, tools)
        self._batch.append(step)
        self._size += step.size
        self._batch_has_call |= bool(step.called)
        self._batch_has_fetch |= step.role == "fetch"
        if step.updated_at or self._ends_at or (step.called and not self._batch_has_fetch):
            self._end_batch(out, tools)
        if step.updated_at and any(each.past_forward for each in self._members):
            self._ends_at = max(map(_last_time, self._members))
        count = len(self._members) + len(self._batch)
        is_in_vain = step.updated_at and not self._ends_at
        if is_in_vain or self._size > MAX_WAITING_RECORDS or count > 4 * MAX_WAITING_CALLS:
            self._end_batch(out, tools)
            self._end_step(out, tools)

    def finish(self, out: list[Step], tools: Tools) -> None:
        """A step whose update is still to come is left out, unless there is no other."""
        self._end_batch(out, tools)
        if self._ends_at or not self._has_trained:
            self._end_step(out, tools)

    def _skip(self, out: list[Step], tools: Tools) -> None:
        """What led up to a call that `every` leaves out is not timed either."""
        if self._batch_has_call:
            self._end_batch(out, tools)
        if self._ends_at:
            self._end_step(out, tools)
        if not any(each.called for each in self._members):
            self._batch, self._members = self._members + self._batch, []
        for each in self._batch:
            out.append(replace(each, wall=0.0, gaps=[*each.gaps, {"untimed": each.wall}]))
        self._start_batch()

    def _end_batch(self, out: list[Step], tools: Tools) -> None:
        batch, has_fetch = self._batch, self._batch_has_fetch
        calls = [each for each in batch if each.called]
        trains = any(each.past_forward for each in calls)
        if not calls or (trains and tools.has_updates):
            self._members += batch
        else:
            if has_fetch and len(calls) == 1 and not trains:
                out.append(_joined(batch, _last_time(calls[0]), self._others_until, tools))
            else:
                out += (each for each in batch if each.role != "phase")
                self._members += (each for each in batch if each.role == "phase")
            self._others_until = max(map(_last_time, calls))
        self._start_batch()

    def _start_batch(self) -> None:
        self._batch, self._batch_has_call, self._batch_has_fetch = [], False, False
        self._size = sum(each.size for each in self._members)

    def _end_step(self, out: list[Step], tools: Tools) -> None:
        members, self._members = self._members, []
        if self._ends_at:
            out.append(_joined(members, self._ends_at, self._others_until, tools))
            self._has_trained = True
        else:
            out += members
        self._ends_at, self._size = 0, sum(each.size for each in self._batch)


def _first_time(step: Step) -> int:
    return int(step.sums[0].host_starts[0] if step.sums else step.pieces[0]["time"][0])


def _last_time(step: Step) -> int:
    return int(step.pieces[-1]["time"][-1] if step.pieces else step.sums[0].host_ends.max())


def _joined(members: Sequence[Step], until: int, since: int, tools: Tools) -> Step:
    """One step, which also has the gaps between its pieces from `since` to `until`."""
    step = Step(mode=None, role="loop", start=members[0].start, thread=members[0].thread)
    pieces = [(piece, each) for each in members for piece in each.pieces]
    pieces.sort(key=lambda item: item[0]["time"].item(0))
    step.sums = [sums for each in members for sums in each.sums]
    ordered = [piece for piece, _ in pieces] if step.sums else _bridged(pieces, until, since, tools)
    step.extend(ordered, any(each.warm_up for each in members), tools.pauses)

    gaps: list[Gap] = [gap for each in members for gap in each.gaps] or [{}]
    within = merge_gaps({}, *gaps[1:])
    step.own = within.get("layerclock", 0.0)
    step.wall = sum(each.wall for each in members)
    step.wall += sum(within.pop(name, 0.0) for name in ("between", "gc", "layerclock"))
    step.gaps = [gaps[0], within]
    return step


def _bridged(
    pieces: Sequence[tuple[Records, Step]], until: int, since: int, tools: Tools
) -> list[Records]:
    """The pieces, with one more for each gap that belongs to the step."""
    payers = [tools.payers[piece["code"].item(0)] for piece, _ in pieces]
    passes = [(i, x.backward) for i, x in enumerate(payers) if pieces[i][1].called]
    losses = {
        index
        for (forward, was_backward), (backward, is_backward) in pairwise(passes)
        if is_backward and not was_backward
        for index in range(forward, backward)
    }
    result = [pieces[0][0]]
    for index, ((piece, owner), (following, next_owner)) in enumerate(pairwise(pieces)):
        bridge = join([piece[-1:], following[:1]]).copy()
        (start, end), ended_by = bridge["time"].tolist(), bridge["code"].item(0)
        # What lies between two fetches, such as the end of an epoch, is no part of a step.
        is_outside = owner.role == next_owner.role == "fetch" or not since <= start <= end <= until
        if not is_outside and ended_by != Signal.BREAK:
            # On a GPU, what follows a fetch is above all the batch's copy to it.
            copies = owner.role == "fetch" and bridge["stream"].any()
            payer = Payer("loss" if index in losses else "data" if copies else "other")
            bridge["code"][0], bridge["tag"][0] = tools.number(payer), BRIDGE_TAG
            result.append(bridge)
        result.append(following)
    return result
