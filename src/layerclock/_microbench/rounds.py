"""Run layers in short rounds until their medians are steady or their time is up."""

from __future__ import annotations

import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

from layerclock._errors import LayerclockError
from layerclock._microbench.runner import Bench
from layerclock._microbench.steadiness import is_steady
from layerclock._model.profile import Row

_WARM_UP_SECONDS = 0.05
_ROUND_SECONDS = 0.05
_LEAST_ROUNDS = 6  # a median can look steady for a moment
_LEAST_STEPS = 3

clock: Callable[[], float] = time.perf_counter


@dataclass(eq=False)
class Trial:
    """The steps that one layer has run so far."""

    bench: Bench
    steps: int = 0
    seconds: float = 0.0
    error: Exception | None = None

    def warm_up(self, budget: float) -> Trial:
        self._run(_WARM_UP_SECONDS)
        self.bench.reset()
        self.steps, self.seconds = 0, 0.0
        self.run_until(min(_ROUND_SECONDS, budget))
        return self

    def run_until(self, allowed: float) -> None:
        """One whose steps are long sits some rounds out, so that its samples span the run too."""
        if self.error is None and self.seconds < allowed:
            try:
                self._run(allowed - self.seconds)
            except Exception as error:
                self.error = error

    def result(self) -> Row:
        if self.error is not None:
            raise self.error
        profile = self.bench.profile()
        row = profile.layers[0]
        if row.forward is None:
            raise LayerclockError(f"{row.name!r} could not be timed. {' '.join(profile.notes)}")
        return replace(row, note=" ".join(filter(None, [row.note, *profile.notes])) or None)

    def _run(self, seconds: float) -> None:
        until = self.seconds + seconds
        while self.seconds < until:
            start = clock()
            self.bench.step()
            self.seconds += clock() - start
            self.steps += 1


def checked_budget(seconds: Any) -> float:
    if isinstance(seconds, bool) or not isinstance(seconds, Real):
        raise TypeError(f"budget must be a number of seconds, not {seconds!r}.")
    if not 0 < float(seconds) < float("inf"):
        raise ValueError(f"budget must be a finite number of seconds above 0, not {seconds}.")
    return float(seconds)


def take_rounds(
    trials: Sequence[Trial],
    budget: float,
    advance: Callable[[float], None] = lambda _: None,
) -> None:
    """Each round has a new order and all stop together, so drift slows every layer alike.

    `advance` is told how much of the budget has been used, from 0 to 1.
    """
    shuffler, rounds = random.Random(0), 1
    while rounds * _ROUND_SECONDS < budget:
        running = [trial for trial in trials if trial.error is None]
        if rounds >= _LEAST_ROUNDS and all(is_steady(each.result()) for each in running):
            return
        rounds += 1
        for trial in shuffler.sample(running, len(running)):
            trial.run_until(min(rounds * _ROUND_SECONDS, budget))
        advance(min(rounds * _ROUND_SECONDS / budget, 1.0))
    for trial in trials:
        while trial.error is None and trial.steps < _LEAST_STEPS:
            trial.run_until(trial.seconds + 1e-9)
