"""What every adapter keeps of an instrumented model."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from layerclock._analysis.journal import Journal
from layerclock._errors import LayerclockError, UnknownNameError, log
from layerclock._model.records import Mode
from layerclock._runtime.layer_tree import Anatomy, LayerTree
from layerclock._runtime.sampling import Sampler
from layerclock._runtime.selection import Selection


class Recording:
    """One model, from `instrument` to `remove`. It does not keep the model alive."""

    def __init__(self, model: Any, selection: Selection, anatomy: Anatomy) -> None:
        self.selection = selection
        self.tree = LayerTree(model, selection, anatomy)
        self.journal = Journal()
        self.notices: list[str] = []
        self.samplers: dict[Hashable, Sampler] = {}
        self.stopped = False

    def check_patterns(self) -> None:
        if complaints := self.selection.complaints(self.tree.paths()):
            raise UnknownNameError(" ".join(complaints))

    def add_sampler(self, loop: Hashable, mode: Mode | None) -> Sampler:
        """Each `loop`, such as a step function, has its steps counted apart."""
        sampler = Sampler(self.selection.every, self.journal.stopwatch.add_loop(mode))
        return self.samplers.setdefault((loop, mode), sampler)

    def clear(self) -> None:
        self.journal.clear()
        for sampler in list(self.samplers.values()):
            sampler.restart()

    def complain(self, message: str) -> None:
        """Say something once now, and again in every report."""
        if message not in self.notices:
            self.notices.append(message)
            log.warning("layerclock: %s", message)

    def stop_after(self, error: Exception) -> None:
        """A fault in the bookkeeping stops timing, not training."""
        log.debug("layerclock: internal error", exc_info=error)
        if not self.stopped:
            self.stopped = True
            self.complain(
                f"Timing stopped after an internal error ({error!r}). Training is not "
                "affected. Call instrument() again to resume."
            )


def not_instrumented(name: str) -> LayerclockError:
    return LayerclockError(
        f"{name!r} is not instrumented. Call layerclock.instrument(model) before "
        "training it. A copy, a loaded model or a part of a model needs its own call."
    )
