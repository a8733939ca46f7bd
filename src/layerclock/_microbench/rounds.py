"""Run layers in short rounds until their medians are steady or their time is up."""

from __future__ import annotations

import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from layerclock._microbench.runner import Bench
from layerclock._microbench.steadiness import is_steady
from layerclock._model.profile import Row

_WARM_UP_SECONDS = 0.05
_ROUND_SECONDS = 0.05
_LEAST_ROUNDS = 6  # a median can look steady for a moment
_LEAST_STEPS = 3

clock: Callable[[], float] = time.perf_counter


@dataclass(eq=False)
class Contender:
    bench: Bench
    steps: int = 0
    seconds: float = 0.0
    error: Exception | None = None

    def warm_up(self) -> None:
        self._run(_WARM_UP_SECONDS)
        self.bench.reset()
        self.steps, self.seconds = 0, 0.0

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
        return self.bench.row()

    def _run(self, seconds: float) -> None:
        until = self.seconds + seconds
        while self.seconds < until:
            start = clock()
            self.bench.step()
            self.seconds += clock() - start
            self.steps += 1


def warmed_up(bench: Bench, budget: float) -> Contender:
    contender = Contender(bench)
    contender.warm_up()
    contender.run_until(min(_ROUND_SECONDS, budget))
    return contender


def take_rounds(
    contenders: Sequence[Contender],
    budget: float,
    advance: Callable[[float], None] = lambda _: None,
) -> None:
    """Each round has a new order and all stop together, so drift slows every layer alike.

    `advance` is told how much of the budget has been used, from 0 to 1.
    """
    shuffler, rounds = random.Random(0), 1
    while rounds * _ROUND_SECONDS < budget:
        running = [contender for contender in contenders if contender.error is None]
        if rounds >= _LEAST_ROUNDS and all(is_steady(each.bench.row()) for each in running):
            return
        rounds += 1
        for contender in shuffler.sample(running, len(running)):
            contender.run_until(min(rounds * _ROUND_SECONDS, budget))
        advance(min(rounds * _ROUND_SECONDS / budget, 1.0))
    for contender in contenders:
        while contender.error is None and contender.steps < _LEAST_STEPS:
            contender.run_until(contender.seconds + 1e-9)
