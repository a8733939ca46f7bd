"""Join a step's intervals into nested spans."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from layerclock._analysis.intervals import Intervals
from layerclock._model.records import Payer, Phase


@dataclass
class Span:
    """A layer's pass, or with an empty path, a phase. Times are nanoseconds."""

    path: str
    phase: Phase
    start: int
    end: int
    stream: int  # of its last marker


def nested_spans(
    intervals: Intervals, payers: Sequence[Payer], paths: Mapping[int, str]
) -> list[Span]:
    """Parents first. Time after a signal is nobody's."""
    spans: list[Span] = []
    open_spans: list[Span] = []
    columns = (intervals.payers, intervals.starts, intervals.ends, intervals.streams)
    for number, start, end, stream in zip(*(each.tolist() for each in columns), strict=True):
        if number < 0:
            continue
        payer = payers[number]
        stack = ["", *(paths[layer] for layer in payer.layers if layer in paths)]
        for level, path in enumerate(stack):
            phase = payer.layers_pass if level else payer.phase
            if level < len(open_spans):
                span = open_spans[level]
                called_again = payer.starts_call and level == len(stack) - 1
                if (span.path, span.phase, span.end) == (path, phase, start) and not called_again:
                    span.end, span.stream = end, stream
                    continue
                del open_spans[level:]
            open_spans.append(Span(path, phase, start, end, stream))
            spans.append(open_spans[-1])
        del open_spans[len(stack) :]
    return spans
