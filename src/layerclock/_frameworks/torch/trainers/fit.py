"""What the trainers' callbacks share: time one fit, fill its lifecycle, log it and report it."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import suppress
from time import perf_counter
from typing import Any

from layerclock._analysis.lifecycle_recorder import LifecycleRecorder
from layerclock._errors import LayerclockError, log
from layerclock._frameworks.torch import ranks
from layerclock._frameworks.torch.session import key_of, sessions
from layerclock._frameworks.watch import Watch
from layerclock._model.profile import Profile
from layerclock._model.records import PASSES
from layerclock._runtime.selection import Selection

_LOGGED_ROWS = 10
_LOG_SHARE = 0.01  # of the time, as epochs may be short


class Fit:
    def __init__(self, selection: Selection) -> None:
        self._watch = Watch(selection)
        self._merged: Profile | None = None
        self._spans = LifecycleRecorder()
        self._last_event = self._next_log = 0.0
        self._logged: set[str] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        """A trainer may send its callbacks to new processes."""
        return Fit, (self._watch.selection,)

    @property
    def profile(self) -> Profile | None:
        return self._merged or self._watch.profile

    def start(self, model: Any) -> None:
        self._watch.forget()
        self._merged, self._next_log, self._logged = None, 0.0, set()
        try:
            self._watch.start(model)
        except LayerclockError as error:
            log.warning("layerclock: this run is not timed. %s", error)
            return
        journal = sessions[key_of(model)].journal
        journal.fill_lifecycle_from_loop()
        self._spans = journal.lifecycle

    def begin(self, span: str, since_last_event: bool = False) -> None:
        """A batch begins the loop that it is part of, as validation may interrupt training."""
        at = self._last_event if since_last_event else None
        if span.endswith("_batch") and not self._spans.is_open(loop := span.removesuffix("_batch")):
            self._spans.begin(loop, at)
        self._spans.begin(span, at)
        self._last_event = perf_counter()

    def end(self, span: str) -> None:
        self._spans.end(span)
        self._last_event = perf_counter()

    def log(self, write: Callable[[dict[str, float]], None], is_last: bool = False) -> None:
        """The run, the phases, and the rows that have been among the slowest."""
        if (start := perf_counter()) < self._next_log and not is_last:
            return
        try:
            if profile := self._watch.profile:
                scalars = profile.scalars()
                rows = [key for key in scalars if key.split("/")[1] in PASSES]
                self._logged.update(sorted(rows, key=scalars.__getitem__)[-_LOGGED_ROWS:])
                left_out = set(rows) - self._logged
                write({key: value for key, value in scalars.items() if key not in left_out})
        except Exception as error:
            log.warning("layerclock: the times could not be logged: %r", error)
        self._next_log = start + (perf_counter() - start) / _LOG_SHARE

    def stop(self, prints: bool, with_all_ranks: bool = True) -> None:
        self.end("fit")
        self._watch.stop()
        with suppress(ValueError):  # the ranks of a pipeline have different layers
            self._merged = ranks.gather(self._watch.profile) if with_all_ranks else None
        if prints:
            self._watch.show(self._merged)


class FitCallback:
    """The arguments and the result of a trainer's callback."""

    def __init__(
        self,
        *,
        every: int = 1,
        depth: int | None = None,
        only: str | Iterable[str] | None = None,
        fused: bool | None = None,
        costs: bool = False,
    ) -> None:
        self._fit = Fit(Selection.parse(every, depth, only, fused, costs))

    @property
    def profile(self) -> Profile | None:
        """What has been timed so far, and at the end that of all ranks. None before a step."""
        return self._fit.profile
