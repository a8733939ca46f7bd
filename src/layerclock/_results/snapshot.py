"""Turn a journal and a description of the model into a `Profile`."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from layerclock._errors import LayerclockError
from layerclock._results.history import History, Series
from layerclock._results.journal import Journal
from layerclock._results.profile import Event, Profile, Row, Timing
from layerclock._results.sites import MODES, PASSES, PHASES, Mode, Phase, Shape, Site
from layerclock._results.tally import Figure, Intervals, Tally


@dataclass(frozen=True)
class LayerFacts:
    """What an adapter knows of a timed layer."""

    number: int  # as in `Site.layers`
    parent: int | None  # the nearest ancestor that is timed too
    name: str
    path: str
    type: str
    params: int
    output_shape: Shape | tuple[Shape | None, ...] | None
    caveat: str | None = None


def take_snapshot(
    journal: Journal,
    mode: Mode | None,
    *,
    model: str,
    device: str,
    layers: Sequence[LayerFacts],
    notes: Sequence[str] = (),
) -> Profile:
    history, dropped = journal.snapshot()
    notes = [*journal.notices, *notes]
    if dropped:
        notes.append(
            f"{dropped:,} records were lost, and the steps that they belonged to are left out. "
            "Time fewer layers with depth= or only=, or lower steps_per_execution."
        )
    series = _choose(history, mode, model, notes)
    tally = series.shown
    timings = tally.timings()
    paths = {layer.number: layer.path for layer in layers}
    first = tally.steps - len(tally.latest)
    return Profile(
        model=model,
        mode=series.mode,
        execution=series.execution,
        device=device,
        batch_shape=tally.batch_shapes.most_common(1)[0][0],
        step=timings[Figure("step")],
        layers=tuple(_row(layer, series, timings) for layer in _execution_order(layers, tally)),
        events=tuple(
            event
            for number, intervals in enumerate(tally.latest, first)
            for event in _events(number, intervals, journal.sites, paths)
        ),
        warmup=series.warm_up.steps,
        dropped=dropped,
        notes=(*_series_notes(series, history, bool(layers)), *notes),
        _phases={p: t for p in PHASES if (t := timings.get(Figure("phase", p)))},
        _outside={p: t for p in (*PASSES, None) if (t := timings.get(Figure("outside", p)))},
        _warmup_seconds=series.warm_up.total(Figure("step")),
        _only_warmup=not series.timed.steps,
    )


def _choose(history: History, mode: Mode | None, model: str, notes: Sequence[str]) -> Series:
    ran = {each: series for each in MODES if (series := history.best(each))}
    if not ran:
        hint = (
            "Run fit, evaluate, predict or your own loop first. A tf.function that was traced "
            "before instrument() is not timed: create it again afterwards."
        )
        raise LayerclockError(f"No step of {model!r} has been timed. {' '.join(notes or [hint])}")
    if mode is not None and mode not in ran:
        others = " or ".join(f"mode={each!r}" for each in ran)
        raise LayerclockError(f"No {mode} step of {model!r} has been timed. Ask for {others}.")
    return ran[mode] if mode else next(iter(ran.values()))


def _series_notes(series: Series, history: History, has_layers: bool) -> Iterator[str]:
    tally = series.shown
    if not series.timed.steps:
        yield (
            "Every step was warm-up, so these times may include tracing and compiling. "
            "Run more steps."
        )
    if has_layers and not any(figure.kind == "layer" for figure in tally.columns):
        yield (
            "No timed layer ran in these steps. If the layers are called in a tf.function that "
            "was traced before instrument(), create that function again."
        )
    if tally.batch_shapes.most_common(1)[0][1] <= tally.steps / 2:
        yield f"These steps had {len(tally.batch_shapes)} batch shapes, so their times vary."
    for other in history.series.values():
        if other.mode == series.mode and other is not series:
            steps = other.timed.steps + other.warm_up.steps
            yield f"Steps that ran in {other.execution} mode ({steps:,}) are not included."


def _execution_order(layers: Sequence[LayerFacts], tally: Tally) -> Iterator[LayerFacts]:
    """Parents first, siblings as they first ran, and those that never ran last."""
    children: dict[int | None, list[LayerFacts]] = {}
    never = len(tally.columns)
    for layer in sorted(
        layers, key=lambda layer: tally.columns.get(Figure("layer", None, layer.number), never)
    ):
        children.setdefault(layer.parent, []).append(layer)

    def below(parent: int | None) -> Iterator[LayerFacts]:
        for layer in children.get(parent, []):
            yield layer
            yield from below(layer.number)

    return below(None)


def _row(layer: LayerFacts, series: Series, timings: Mapping[Hashable, Timing]) -> Row:
    def timing(kind: str, phase: Phase | None) -> Timing | None:
        return timings.get(Figure(kind, phase, layer.number))

    forward, backward = timing("layer", "forward"), timing("layer", "backward")
    calls = series.shown.calls[layer.number]
    if layer.caveat:
        note = layer.caveat
    elif not forward:
        unused = "" if series.execution == "eager" else ", or its output is unused"
        note = f"did not run: not called{unused}"
    elif not calls:
        note = "not called itself: these are its children's times"
    elif not backward and series.mode == "train":
        note = "no gradient is computed for it"
    else:
        note = None
    return Row(
        name=layer.name,
        path=layer.path,
        type=layer.type,
        depth=layer.path.count("/") + 1,
        params=layer.params,
        output_shape=layer.output_shape,
        calls=calls / forward.count if forward else 0.0,
        forward=forward,
        backward=backward,
        forward_self=timing("self", "forward"),
        backward_self=timing("self", "backward"),
        clock="steady_clock",
        note=note,
        _both=timing("layer", None),
        _both_self=timing("self", None),
    )


def _events(
    step: int, intervals: Intervals, sites: Sequence[Site], paths: Mapping[int, str]
) -> list[Event]:
    """Join neighbouring intervals into nested spans, parents first."""
    spans: list[tuple[str, Phase, list[int]]] = []
    open_spans: list[tuple[str, Phase, list[int]]] = []
    columns = (intervals.sites.tolist(), intervals.starts.tolist(), intervals.ends.tolist())
    for number, start, end in zip(*columns, strict=True):
        site = sites[number]
        stack = ["", *(paths[layer] for layer in site.layers if layer in paths)]
        for level, path in enumerate(stack):
            if level < len(open_spans):
                *name, times = open_spans[level]
                called_again = site.starts_call and level == len(stack) - 1
                if name == [path, site.phase] and times[1] == start and not called_again:
                    times[1] = end
                    continue
                del open_spans[level:]
            open_spans.append((path, site.phase, [start, end]))
            spans.append(open_spans[-1])
        del open_spans[len(stack) :]
    return [Event(step, path, phase, start / 1e9, end / 1e9) for path, phase, (start, end) in spans]
