"""Time one layer alone, or at every point of a grid."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, TypeAlias

from layerclock._errors import gist, log
from layerclock._microbench.grid import Grid
from layerclock._microbench.rounds import Trial, take_rounds
from layerclock._microbench.runner import Bench, LayerRunner, Settings
from layerclock._microbench.steadiness import is_noisy, with_verdict
from layerclock._model.profile import Row
from layerclock._model.sweep import Point, Sweep

# Points that are timed together are all in memory. A larger grid is split at random into groups.
_MOST_POINTS = 64
_MOST_BYTES = 2**30

MakeBench: TypeAlias = Callable[[ExitStack, Mapping[str, Any]], Bench]
RunnerOf: TypeAlias = Callable[[Any], LayerRunner]


def time_alone(layer: Any, runner_of: RunnerOf, settings: Settings, budget: float) -> Row:
    with ExitStack() as undo:
        trial = Trial(runner_of(layer).bench(undo, layer, {}, settings)).warm_up(budget)
        take_rounds([trial], budget)
        measured = trial.result()
    if (row := with_verdict(measured)) is not measured:
        log.warning("layerclock: %r is %s", row.name, row.note)
    return row


def bench_maker(
    layer: Any, is_factory: bool, grid: Grid, runner: LayerRunner, runner_of: RunnerOf
) -> MakeBench:
    def make_bench(undo: ExitStack, point: Mapping[str, Any]) -> Bench:
        changes = grid.arguments_at(point)
        with runner.restoring_random_state():
            made = layer(**changes) if is_factory else layer
        layout, own = changes.get("data_format"), runner_of(made)
        is_first = layout == "channels_first" if layout else own.is_channels_first(made)
        settings = grid.settings_at(point, own.map_shapes, is_first)
        return own.bench(undo, made, {} if is_factory else changes, settings)

    return make_bench


def run(name: str, grid: Grid, make_bench: MakeBench, budget: float, progress: bool) -> Sweep:
    points = grid.points()
    waiting = random.Random(0).sample(range(len(points)), len(points))
    done: dict[int, Point] = {}
    with _progress(name, len(points), progress) as show:
        try:
            while waiting:
                _run_group(points, waiting, done, make_bench, budget, show)
        except KeyboardInterrupt:
            log.warning("layerclock: interrupted, with %d of %d points.", len(done), len(points))
            return Sweep(name, tuple(done[i] for i in sorted(done)), True, grid.axes)
    return Sweep(name, tuple(done[i] for i in sorted(done)), False, grid.axes)


def _run_group(
    points: list[dict[str, Any]],
    waiting: list[int],
    done: dict[int, Point],
    make_bench: MakeBench,
    budget: float,
    show: Callable[[float], None],
) -> None:
    """Move some points from `waiting` to `done`. Getting a point ready counts as half its work."""
    trials: dict[int, Trial] = {}
    with ExitStack() as undo:
        try:
            size = 0
            while waiting and len(trials) < _MOST_POINTS and size < _MOST_BYTES:
                index = waiting.pop()
                try:
                    trials[index] = Trial(make_bench(undo, points[index])).warm_up(budget)
                    size += trials[index].bench.bytes
                except Exception as error:
                    done[index] = _failed(points[index], error)
                show(len(done) + len(trials) / 2)
            before, count = len(done), len(trials)
            take_rounds([*trials.values()], budget, lambda x: show(before + count * (1 + x) / 2))
        finally:
            for index, trial in trials.items():
                done[index] = _finished(points[index], trial)
    show(len(done))


def _finished(values: Mapping[str, Any], trial: Trial) -> Point:
    try:
        row, profile = trial.result(), trial.bench.profile()
    except Exception as error:
        return _failed(values, error)
    facts = {"mode": profile.mode, "execution": profile.execution, "device": profile.device}
    return Point(values, row, profile.batch_shape, is_noisy(row), None, facts)


def _failed(values: Mapping[str, Any], error: Exception) -> Point:
    return Point(values, None, None, False, f"{type(error).__name__}: {gist(error)}", {})


@contextmanager
def _progress(name: str, total: int, shown: bool) -> Iterator[Callable[[float], None]]:
    """A bar that is drawn between rounds, as a thread that redraws it would disturb the timing."""
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    live = shown and (console.is_terminal or console.is_jupyter)
    bar = Progress(console=console, auto_refresh=False, transient=True, disable=not live)
    task, quarters = bar.add_task(f"Timing {total:,} points", total=total), set()

    def show(done: float) -> None:
        bar.update(task, completed=done, refresh=True)
        if shown and not live and (quarter := int(4 * done / total)) not in quarters:  # for a log
            quarters.add(quarter)
            console.out(f"layerclock: {quarter / 4:.0%} of {total:,} points of {name!r}")

    with bar if live else ExitStack():
        yield show
