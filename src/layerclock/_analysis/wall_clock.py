"""Give every moment of a run to a step, or to what the program did in the gap before one."""

from __future__ import annotations

from collections import defaultdict
from typing import TypeAlias

import numpy as np

from layerclock._analysis.intervals import Records
from layerclock._analysis.pauses import Pauses
from layerclock._analysis.steps import Piece, Step
from layerclock._model.activity import ACTIVITIES, IDLE, SKIPPED, Activity
from layerclock._model.records import Mode

# Seconds by the name of a `Part` or a `Task`, and the numbers of untimed steps.
Gap: TypeAlias = dict[str, float]
STEPS, _INFERENCE_STEPS = "steps", "inference_steps"
_MOST_KEPT = 4096


def add_to(gap: Gap, name: str, amount: float) -> None:
    if amount:
        gap[name] = gap.get(name, 0.0) + amount


def merge_gaps(gap: Gap, *others: Gap) -> Gap:
    for other in others:
        for name, amount in other.items():
            gap[name] = gap.get(name, 0.0) + amount
    return gap


def _move(gap: Gap, name: str, to: str, into: Gap | None = None) -> None:
    add_to(gap if into is None else into, to, gap.pop(name, 0.0))


class WallClock:
    """A run is the calls of a trainer's loop, or the user's own loop from its first step on.

    So the time between two calls of `fit` is no part of it.
    """

    def __init__(self) -> None:
        self.traces: list[int] = []  # when the latest traces of the model began
        self._now: int | None = None  # how far it has got
        self._activity = IDLE
        self.clear()

    def clear(self) -> None:
        self._gaps: dict[Mode | None, Gap] = defaultdict(dict)  # since each loop's last piece
        self._carried: dict[Mode | None, Gap] = defaultdict(dict)  # from steps that do not count
        self._in_own_loop = self._has_lost = False
        # Once the user's own loop trains, all inference is its validation. Whether a call of the
        # model trains is known only later, so until then `_inference` keeps its time and seconds.
        self._training_since: int | None = None
        self._inference: list[tuple[int, str, float]] = []
        self._own_training: Gap = {}  # what belongs to that training, and to none of its steps

    def note_trace(self, time: int) -> None:
        self.traces = [*self.traces[-_MOST_KEPT:], time]

    def lose(self) -> None:
        self._has_lost = True

    def feed(self, pieces: list[Piece], activities: Records, pauses: Pauses) -> None:
        """Cut time at every edge of a piece and at every activity, and add like stretches up."""
        if not pieces and not len(activities):
            return
        pieces.sort(key=lambda piece: piece.queued)
        spans = np.array([piece[:3] for piece in pieces], np.int64).reshape(-1, 3)
        queued, order = spans[:, 0], np.argsort(activities["time"], kind="stable")
        changed, (skipped, numbers) = (
            activities["time"][order],
            divmod(activities["tag"][order], SKIPPED),
        )
        now = int(np.append(queued, changed).min()) if self._now is None else self._now
        states = np.append(self._activity, numbers)

        # Where the pieces of two threads overlap, the later one is cut short.
        edges = np.maximum.accumulate(np.append(now, spans[:, 1:]))
        times = np.append(edges, np.maximum(changed, now))
        order = np.argsort(times, kind="stable")
        starts = times[order]
        ends = np.append(starts[1:], starts[-1])
        slots = np.cumsum(order < len(edges)) - 1  # 2i is the gap before piece i, and 2i + 1 is it
        doing = states[np.cumsum(order >= len(edges))]
        inside = slots % 2 == 1
        doing[inside] = states[np.searchsorted(changed, queued, "right")][slots[inside] // 2]

        skips = 2 * np.searchsorted(queued, changed) * SKIPPED + numbers
        keys, groups = np.unique(np.append(slots * SKIPPED + doing, skips), return_inverse=True)
        amounts = ends - starts, pauses.gc.within(starts, ends), pauses.own.within(starts, ends)
        sums = [np.bincount(groups[: len(starts)], each, len(keys)) / 1e9 for each in amounts]
        sums.append(np.bincount(groups[len(starts) :], skipped, len(keys)).astype(float))
        for key, seconds, gc, own, steps in zip(*(x.tolist() for x in (keys, *sums)), strict=True):
            slot, number = divmod(key, SKIPPED)
            if slot % 2:
                self._add_piece(pieces[slot // 2], ACTIVITIES[number], seconds)
            elif seconds or steps:
                self._add_gap(edges.item(slot), ACTIVITIES[number], seconds, gc, own, steps)
        self._now, self._activity = ends.item(-1), states.item(-1)

    def carry(self, step: Step, is_untimed: bool) -> None:
        """For a step that is left out, or in which the model did not run."""
        gap = merge_gaps(self._carried[step.loop], *step.gaps)
        add_to(gap, "untimed" if is_untimed or step.left_out else "between", step.wall)
        add_to(gap, STEPS, is_untimed)

    def gap_of(self, step: Step, mode: Mode, is_first: bool, is_compiled: bool) -> Gap:
        """What is counted with a step besides its own time. `is_first` of its run."""
        before, *within = step.gaps or [{}]
        carried = self._carried.pop(step.loop, {})
        gap = merge_gaps({}, before, carried, *within)
        if step.loop is not None or not step.gaps:
            return gap
        # Only Python can bracket a compilation. In the user's own loop, the markers come after it.
        traced_at = self._last_trace_for(step) if step.warm_up else None
        is_traced = traced_at is not None and (
            is_first or traced_at >= step.start - 1e9 * before.get("between", 0.0)
        )
        compiled_before = is_compiled and step.warm_up and (bool(step.called) or is_traced)
        if compiled_before:
            _move(gap, "between", "compiling")
        if mode == "train":
            self._begin_training(step.start)
        self._sort_untimed(gap, mode)
        if mode != "train":
            for name, seconds in (
                *gap.items(),
                ("compiling" if compiled_before else "", step.wall),
            ):
                if name != STEPS:
                    self._add_inference(step.start, name == "compiling", seconds)
        if is_first:
            gap = merge_gaps({}, *within)
            if compiled_before:
                _move(gap, "between", "compiling")
            if compiled_before and traced_at is not None:
                add_to(gap, "compiling", max(step.start - traced_at, 0) / 1e9)
        return gap

    def take_rest(self, mode: Mode, is_own_loop: bool) -> Gap:
        """What has come since the last step of a run."""
        gap = merge_gaps(self._gaps.pop(mode, {}), self._carried.pop(mode, {}))
        if is_own_loop:
            last = merge_gaps(self._gaps.pop(None, {}), self._carried.pop(None, {}))
            if last.get(STEPS) or last.get(_INFERENCE_STEPS):  # else the loop may be long over
                self._sort_untimed(last, mode)
                merge_gaps(gap, last)
        return merge_gaps(gap, self._own_training if mode == "train" else {})

    def _last_trace_for(self, step: Step) -> int | None:
        """A region may have begun the step before its compiled part was traced."""
        until = max(step.start, step.warm_up_start)
        return next((at for at in reversed(self.traces) if at < until), None)

    def _add_piece(self, piece: Piece, activity: Activity, seconds: float) -> None:
        step, (loop, in_fit_as, task) = piece.step, activity
        if not step.start:
            step.start = piece.start
        if piece.warm_up and not step.warm_up_start:
            step.warm_up_start = piece.start
        step.wall += seconds
        if loop is not None:
            self._add_nested(piece.start, activity, seconds, piece.warm_up)
            if step.mode != loop:  # such as a callback's own call of the model
                add_to(self._gaps[loop], task, seconds)
                return
        elif in_fit_as is None:
            self._in_own_loop = True
        step.loop, self._has_lost = loop, False
        if len(step.gaps) < 2:
            step.gaps.append(self._gaps.pop(loop, {}))
        else:
            merge_gaps(step.gaps[1], self._gaps.pop(loop, {}))

    def _add_gap(
        self, time: int, activity: Activity, seconds: float, gc: float, own: float, steps: float
    ) -> None:
        loop, _, task = activity
        if loop is not None:
            self._add_nested(time, activity, seconds, task == "first_untimed")
        elif not self._in_own_loop:
            return
        gap = self._gaps[loop]
        add_to(gap, "untimed" if self._has_lost else task, max(seconds - gc - own, 0.0))
        add_to(gap, "gc", gc)
        add_to(gap, "layerclock", own)
        add_to(gap, _INFERENCE_STEPS if task == "untimed_inference" else STEPS, steps)

    def _add_nested(self, time: int, activity: Activity, seconds: float, warm_up: bool) -> None:
        """Time in a trainer's loop may also be part of the training around that loop."""
        if activity.loop == "train":
            self._in_own_loop = False
            self._gaps.pop(None, None)
        elif activity.in_fit_as:
            add_to(self._gaps["train"], "compiling" if warm_up else activity.in_fit_as, seconds)
        elif self._in_own_loop:
            self._add_inference(time, warm_up, seconds)

    def _add_inference(self, time: int, is_compiling: bool, seconds: float) -> None:
        part = "compiling" if is_compiling else "validation"
        if self._training_since is None:
            self._inference.append((time, part, seconds))
            if len(self._inference) > 2 * _MOST_KEPT:
                del self._inference[:_MOST_KEPT]
        elif time > self._training_since:
            add_to(self._own_training, part, seconds)

    def _begin_training(self, time: int) -> None:
        if self._training_since is None:
            self._training_since = time
            while self._inference:
                at, part, seconds = self._inference.pop()
                self._add_inference(at, part == "compiling", seconds)

    def _sort_untimed(self, gap: Gap, mode: Mode) -> None:
        """In the user's own loop, the untimed steps before a timed one may be of the other mode."""
        if mode == "train":
            _move(gap, "untimed_inference", "validation")
            gap.pop(_INFERENCE_STEPS, None)
            return
        for name in ("untimed", "first_untimed", STEPS) if self._training_since is not None else ():
            _move(gap, name, name, into=self._own_training)
        _move(gap, "untimed_inference", "untimed")
        _move(gap, _INFERENCE_STEPS, STEPS)
