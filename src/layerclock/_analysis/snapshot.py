"""Turn a journal and a description of the model into a `Profile`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from layerclock._analysis.collector import collector
from layerclock._analysis.history import History, Series
from layerclock._analysis.journal import Journal
from layerclock._analysis.ledger import Count
from layerclock._analysis.merging import straggler_of
from layerclock._analysis.notes import regions_without_rows, row_note, series_notes
from layerclock._analysis.overhead import Overhead
from layerclock._analysis.run_summary import run_of, shifts_of, stalls_of
from layerclock._analysis.shifts import Place, Places
from layerclock._analysis.spans import nested_spans
from layerclock._analysis.totals import LEAD, UNOWNED, Figure, Totals
from layerclock._analysis.updates import with_updates
from layerclock._analysis.work import RooflineFor, with_costs
from layerclock._errors import LayerclockError
from layerclock._model.profile import COLUMNS, Column, Event, Phases, Profile, Row, Timing
from layerclock._model.records import MODES, PHASES, REGION, Clock, Mode, OutputShape
from layerclock._model.work import Memory


@dataclass(frozen=True)
class LayerFacts:
    """What the runtime knows of a timed layer."""

    number: int  # as in `Payer.layers`
    parent: int | None  # the nearest ancestor that is timed too
    name: str
    path: str
    depth: int
    type: str
    params: int
    output_shape: OutputShape
    caveat: str | None = None
    removed: bool = False
    replaced_at: int = 0
    returns_input: bool = False


def take_snapshot(
    journals: Sequence[Journal],
    devices: Sequence[str],
    mode: Mode | None,
    *,
    model: str,
    layers: Sequence[LayerFacts],
    faults: Sequence[str] = (),
    notes: Sequence[str] = (),
    every: int = 1,
    advice: str = "",
    weights: Mapping[int | None, Memory] | None = None,
    counts: Sequence[Count] | None = None,
    roofline_for: RooflineFor = lambda profile, dtypes: None,
) -> Profile:
    """There is a journal for each replica. The first also holds what they have in common.

    `devices` names that of each replica, for one that used no GPU. `faults` are notes that may
    explain why no step was timed, and `advice` is for when nothing does. `weights` is by row, with
    None for those of no row. `counts` is None without `costs=True`.
    """
    histories = [journal.snapshot() for journal in journals]
    mode = _choose(histories[0], mode, model, faults, advice)
    callbacks = journals[0].batches.callback_timings()
    lifecycle = journals[0].lifecycle.snapshot(histories[0].loop_spans)

    places: Places = {layer.number: Place(layer.path, layer.parent) for layer in layers}
    numbers = {layer.path: layer.number for layer in layers}
    batch_size = journals[0].batches.mean_size(mode)

    def overhead_of(series: Series) -> Overhead | None:
        since = int(series.shown.latest[0].host_starts[0])
        return histories[0].stopwatch.overhead(series.mode, since)

    def profile_of(journal: Journal, device: str, history: History) -> Profile | None:
        series = history.best(mode)
        if series is None:
            return None
        history.finish(series, counts_costs=counts is not None)
        totals, overhead = series.shown, overhead_of(series)
        timings = totals.timings()

        def device_of(stream: int) -> str:
            return collector.stream_names.get(stream, "GPU") if stream and series.on_gpu else device

        paths = {layer.number: layer.path for layer in layers}
        rows = [
            _row(layer, series, timings, paths)
            for layer in _execution_order(layers, totals)
            if layer.number in totals.first_seen or not (layer.removed or layer.type == REGION)
        ]
        rows = with_updates(rows, timings, numbers, weights or {})
        remarks = [*series_notes(series, history, bool(layers)), *history.dropped.notes()]
        remarks += regions_without_rows(layers, history, journal)
        profile = Profile(
            model=model,
            mode=mode,
            execution=series.execution,
            device="+".join(sorted(set(map(device_of, totals.streams)))) or device,
            clock=_clock(series.on_gpu),
            batch_shape=next(
                (s for s, _ in totals.batch_shapes.most_common() if s is not None), None
            ),
            step=timings[Figure("step")],
            step_host=timings.get(Figure("step", host=True)),
            phases=Phases(*(timings.get(Figure("phase", phase)) for phase in PHASES)),
            callbacks=callbacks.get((mode, "batch")),
            layers=tuple(rows),
            lifecycle=lifecycle,
            events=tuple(
                Event(
                    number,
                    span.path,
                    span.phase,
                    span.start / 1e9,
                    span.end / 1e9,
                    device_of(span.stream),
                )
                for number, step in enumerate(totals.latest, totals.steps - len(totals.latest))
                if step.repeats.max() == 1
                for span in nested_spans(step, journal.payers, paths)
            ),
            overhead=overhead.ratio if overhead else None,
            warmup=series.warm_up.steps,
            dropped=history.dropped.missing + history.dropped.late + history.dropped.spoilt,
            notes=(*remarks, *faults, *notes),
            _outside=_outside(timings, host=False),
            _outside_host=_outside(timings, host=True),
            _lead=timings.get(LEAD),
            _epoch_callbacks=callbacks.get((mode, "epoch")),
            _every=every,
            _overhead_laps=overhead.steps if overhead else 0,
            _warmup_seconds=series.warm_up.statistics.total(Figure("step")),
            _only_warmup=not series.timed.steps,
            _steps_are_calls=series.of_calls,
            _steps_are_loops=series.of_loops,
            fused=totals.fused_steps > totals.steps / 2,
            _unowned=timings.get(UNOWNED),
            shifts=shifts_of(series, places),
            stalls=stalls_of(series, places),
            _run=run_of(series, places, history.evidence.machine(), batch_size),
        )
        if counts is None:
            return profile
        return with_costs(
            profile, counts, totals.batch_shapes, numbers, weights or {}, roofline_for
        )

    replicas = [
        profile_of(journal, device, history)
        for journal, device, history in zip(journals, devices, histories, strict=True)
    ]
    return straggler_of([replica for replica in replicas if replica is not None])


def _clock(on_gpu: bool) -> Clock:
    return "cuda_events" if on_gpu else "steady_clock"


def _outside(timings: Mapping[Figure, Timing], host: bool) -> dict[str | None, Timing]:
    return {f.phase: t for f, t in timings.items() if f.kind == "outside" and f.host == host}


def _choose(
    history: History, mode: Mode | None, model: str, faults: Sequence[str], advice: str
) -> Mode:
    ran = [each for each in MODES if history.best(each)]
    if not ran:
        reasons = [*faults, *history.dropped.reasons()] or [advice]
        raise LayerclockError(f"No step of {model!r} has been timed. {' '.join(reasons)}")
    if mode == "test" and mode not in ran and "predict" in ran and _trains_in_loops(history):
        return "predict"  # nothing tells that loop's evaluation from prediction
    if mode is not None and mode not in ran:
        others = " or ".join(f"mode={each!r}" for each in ran)
        raise LayerclockError(f"No {mode} step of {model!r} has been timed. Ask for {others}.")
    return mode or ran[0]


def _trains_in_loops(history: History) -> bool:
    return (training := history.best("train")) is not None and training.of_loops


def _execution_order(layers: Sequence[LayerFacts], totals: Totals) -> Iterator[LayerFacts]:
    """Parents first, siblings as they first ran, and those that never ran last."""
    children: dict[int | None, list[LayerFacts]] = {}
    never = len(totals.statistics.columns)
    for layer in sorted(
        layers,
        key=lambda layer: totals.statistics.columns.get(Figure("layer", None, layer.number), never),
    ):
        children.setdefault(layer.parent, []).append(layer)

    def below(parent: int | None) -> Iterator[LayerFacts]:
        for layer in children.get(parent, []):
            yield layer
            yield from below(layer.number)

    return below(None)


def _row(
    layer: LayerFacts, series: Series, timings: Mapping[Figure, Timing], paths: Mapping[int, str]
) -> Row:
    on_gpu = series.on_gpu and layer.number in series.shown.gpu_layers

    def timing(column: Column) -> Timing | None:
        figure = Figure("self" if column.own else "layer", column.phase, layer.number, column.host)
        return timings.get(figure) if on_gpu or not column.host else None

    times: dict[str, Any] = {
        name: timing(c) for name, c in COLUMNS.items() if not c.heading and c.phase != "optimizer"
    }
    forward, backward = times["forward"], times["backward"]
    calls = series.shown.calls[layer.number]
    neighbours = sorted(series.shown.neighbours.get(layer.number, set()) & paths.keys())
    return Row(
        name=layer.name,
        path=layer.path,
        type=layer.type,
        depth=layer.depth,
        params=layer.params,
        output_shape=layer.output_shape,
        calls=calls / forward.count if forward else 0.0,
        clock=_clock(on_gpu if forward else series.on_gpu),
        note=row_note(layer, series, bool(forward), bool(backward)),
        fused_with=tuple(paths[each] for each in neighbours),
        _returns_input=layer.returns_input,
        **times,
    )
