"""The part of `layerclock.ops` that is the same for every framework."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, Protocol

from layerclock._analysis.costs import with_descendants
from layerclock._analysis.op_times import OpRun, assign, assign_to_phase
from layerclock._errors import UnknownNameError
from layerclock._model.ops import Ops
from layerclock._model.profile import Profile
from layerclock._model.records import PHASES
from layerclock._runtime.session import Session

_WARM_UP_STEPS = 2
STEPS = 7  # a recording keeps the markers of no more than its latest eight


class Run(Protocol):
    @property
    def session(self) -> Session: ...
    def step(self) -> None: ...
    def reset(self) -> None: ...
    def profile(self) -> Profile: ...


def check_is_one_batch(batch: Any, *datasets: type) -> None:
    if isinstance(batch, (Iterator, *datasets)) or hasattr(batch, "on_epoch_end"):
        raise TypeError(
            f"Pass one batch, not a {type(batch).__name__}: x, y = next(iter(dataset)) gives one."
        )


def stand_in_note(has_labels: bool) -> str:
    """For a model that has a loss only if it was compiled with one."""
    cause = "the model has no compiled loss" if has_labels else "there is no y"
    return f"The loss is a stand-in, a mean square, as {cause}."


def warm_up(run: Run, layer: Any) -> str | None:
    """Return the path or phase that `layer` means: a name, a path, a layer, a phase or None."""
    for _ in range(_WARM_UP_STEPS):
        run.step()
    path = _path_of(layer, run)
    run.reset()
    return path


def listed(profile: Profile, runs: Sequence[OpRun], run: Run, wanted: str | None) -> Ops:
    journal = run.session.journal
    series = journal.snapshot().best(profile.mode)
    assert series is not None
    if wanted in PHASES and wanted not in profile:
        return Ops((assign_to_phase(runs, series.shown.latest, journal.payers, wanted),), profile)
    numbers = {path: number for number, path in run.session.tree.timed_paths().items()}
    paths = with_descendants(profile.layers, wanted or "")
    rows = {numbers[row.path]: row for row in profile.layers if row.path in paths}
    return Ops(tuple(assign(runs, series.shown.latest, journal.payers, rows)), profile)


def _path_of(layer: Any, run: Run) -> str | None:
    if layer is None:
        return None
    if isinstance(layer, str):
        profile = run.profile()  # a layer that is named like a phase comes first
        return layer if layer in PHASES and layer not in profile else profile[layer].path
    if (node := run.session.tree.node_of(layer)) and node.path:
        return node.path
    raise UnknownNameError(
        f"{layer!r} is not a layer of this model. Pass one, or its name or path."
    )
