"""What could not be timed, and why."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from layerclock import _core
from layerclock._model.records import Fault

_FEWER_MARKERS = "Time fewer layers with depth= or only=, or lower steps_per_execution."
_CAUSES = {
    Fault.DRIVER_ERROR: "the CUDA driver reported an error. If the GPU works otherwise, check "
    "that libcuda.so.1 is the one that the framework uses.",
    Fault.POOL_EXHAUSTED: f"all {_core.MAX_EVENTS:,} CUDA events were in use. {_FEWER_MARKERS}",
    Fault.CAPTURING: "the stream was being captured into a CUDA graph, where nothing can be timed. "
    "Run some steps outside the capture.",
    Fault.SHARED_STREAM: "another thread's step was on the same GPU, and their work cannot be told "
    "apart. Run one step at a time on each GPU.",
}


@dataclass
class Dropped:
    missing: int = 0  # records that were overwritten before they were read
    late: int = 0  # stretches of a backward pass whose call was no longer waiting
    aborted: int = 0  # steps that an exception ended
    under_way: bool = False  # a step has begun, and not ended
    region_payers: set[int] = field(default_factory=set)  # of regions that ran outside any step
    spoilt: int = 0  # the records of `steps`
    steps: Counter[Fault] = field(default_factory=Counter)
    stuck_seconds: float | None = None  # how long a GPU was waited for, if that was in vain

    def notes(self) -> Iterator[str]:
        if self.stuck_seconds is not None:
            yield (
                f"A GPU has reached no marker for {self.stuck_seconds:g} s, so the steps since "
                "then are not included. It may be waiting for another rank. Call report() again "
                "once it has gone on."
            )
        if self.missing:
            yield (
                f"Records were lost ({self.missing:,}), and the steps that they belonged to are "
                f"left out. {_FEWER_MARKERS}"
            )
        if self.late:
            yield (
                "Some backward passes are left out, as the record of their forward pass had been "
                "closed by then. Put each with its forward pass in `with layerclock.step():`."
            )
        for fault, steps in self.steps.items():
            yield f"Steps are left out ({steps:,}) because {_CAUSES[fault]}"

    def reasons(self) -> Iterator[str]:
        """Why there is no step at all."""
        yield from self.notes()
        if self.aborted:
            yield f"Every step that began ({self.aborted:,}) was ended by an exception."
        if self.under_way:
            yield "Its first step is still under way. Ask again once that has ended."
        elif self.region_payers:
            yield "Only regions have run, and no call of the model or its layers."
