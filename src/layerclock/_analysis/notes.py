"""The sentences that qualify a profile or a row. Each states only what was observed."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from layerclock._analysis.history import History, Series
from layerclock._analysis.journal import Journal
from layerclock._model.records import REGION

if TYPE_CHECKING:
    from layerclock._analysis.snapshot import LayerFacts


def series_notes(series: Series, history: History, has_layers: bool) -> Iterator[str]:
    totals = series.shown
    if not series.timed.steps:
        yield (
            "Every step was warm-up, so these times may include tracing and compiling. "
            "Run more steps."
        )
    if has_layers and not totals.first_seen:
        yield "The model ran in these steps, but none of its timed layers was seen to."
    if series.calls_parts:
        yield (
            "Layers were called from outside the model. Such calls make one step, with any call of "
            "the model beside them, until one of them is repeated or a backward pass has run."
        )
    shapes = [count for shape, count in totals.batch_shapes.items() if shape is not None]
    if shapes and max(shapes) <= sum(shapes) / 2:
        yield f"These steps had {len(shapes)} batch shapes, so their times vary."
    for other in history.series.values():
        if other.mode == series.mode and other is not series:
            steps = other.timed.steps + other.warm_up.steps
            device = f" on the {'GPU' if other.on_gpu else 'CPU'}" * (other.on_gpu != series.on_gpu)
            which = f"ran in {other.execution} mode{device}"
            if (other.execution, other.on_gpu) == (series.execution, series.on_gpu):
                which = "are passes of the loop" if other.of_loops else "are no pass of the loop"
            yield f"Steps that {which} ({steps:,}) are not included."


def regions_without_rows(
    layers: Sequence[LayerFacts], history: History, journal: Journal
) -> Iterator[str]:
    ran = {n for code in history.dropped.region_payers for n in journal.payers[code].layers}
    shown = {n for series in history.series.values() for n in series.shown.first_seen}
    for layer in layers:
        if layer.type == REGION and layer.number in ran and layer.number not in shown:
            yield (
                f"The region {layer.path!r} ran outside the timed steps, so it has no row. Put it "
                "in `with layerclock.step():`, with a call of the model."
            )


def row_note(layer: LayerFacts, series: Series, forward: bool, backward: bool) -> str | None:
    if layer.removed:
        return "is no longer in the model: these are its earlier times"
    if series.shown.first_seen.get(layer.number, math.inf) < layer.replaced_at:
        return "was replaced, and these times include the earlier layer's: reset() drops those"
    if layer.caveat or layer.type == REGION:
        return layer.caveat
    if backward and not forward:
        return "its output is unused, so only its gradient is computed"
    if not forward:
        return "did not run: not called" + ", or its output is unused" * (
            series.execution != "eager"
        )
    if not series.shown.calls[layer.number]:
        return "not called itself: these are its children's times"
    if not backward and series.mode == "train" and layer.returns_input:
        return "returns its input, so it has no backward pass"
    return "no gradient is computed for it" if not backward and series.mode == "train" else None
