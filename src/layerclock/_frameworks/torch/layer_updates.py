"""Charge an optimizer's time to layers, where it updates one weight after the other.

Its loop gets a list of the weights that writes a marker as it hands each out. No op changes.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from torch.compiler import is_compiling

from layerclock import _core
from layerclock._frameworks.patching import Function, Patch
from layerclock._frameworks.torch import gpus, private_torch
from layerclock._frameworks.torch.session import TorchSession, sessions
from layerclock._frameworks.torch.tracker import thread
from layerclock._runtime.attribution import Attribution
from layerclock._runtime.registry import guarded, stop_timing


@guarded
def follow(optimizer: Any) -> None:
    """Before its step. Only `costs=True` needs to hear of the errors of a fused update."""
    if sessions:
        has_costs = any(each.counter for each in list(sessions.values()))
        sessions.install(_install, type(optimizer), has_costs)


def _install(_: ExitStack, kind: type, has_costs: bool) -> None:
    loops, others = private_torch.update_functions(kind)
    for owner, name in loops:
        sessions.install(_hook, owner, name, _run_loop)
    for owner, name in others if has_costs else ():
        sessions.install(_hook, owner, name, _run)


def _hook(undo: ExitStack, owner: Any, name: str, run: Function) -> None:
    patch = Patch(undo, owner, name)
    original = patch.original

    @functools.wraps(original)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        if is_compiling() or private_torch.compiler_is_watching() or patch.is_buried:
            return original(*args, **kwargs)
        return run(original, args, kwargs)

    private_torch.hide_from_compiler(hooked)
    private_torch.script_as(hooked, original)
    patch.apply(hooked)


def _run(original: Function, args: Any, kwargs: Any) -> Any:
    try:
        return original(*args, **kwargs)
    except Exception as error:  # no hook of `step` hears of it
        thread.tracker.note_failure(error, "optimizer")
        raise


def _run_loop(original: Function, args: Any, kwargs: Any) -> Any:
    if not (args and type(args[0]) is list and thread.tracker.positions):
        return _run(original, args, kwargs)
    with Markers(args[0]) as markers:
        return _run(original, (markers.around(args[0]), *args[1:]), kwargs)


class Markers:
    """For one loop over some weights, within the optimizer's phase."""

    def __init__(self, weights: Sequence[Any]) -> None:
        self._weights, self._timelines = weights, _timelines(weights) or []

    def __enter__(self) -> Markers:
        return self

    def __exit__(self, *_: object) -> None:
        self.before(None)

    def before(self, weight: Any, /, **_: Any) -> None:
        """It is also a callback for fastai's optimizers, which pass their state."""
        try:
            for timeline in self._timelines:
                stamp = timeline.stamps.get(id(weight), timeline.outer)
                if stamp is not timeline.latest:
                    timeline.latest = stamp
                    _core.write(stamp, timeline.thread_id, timeline.stream)
        except Exception as error:
            stop_timing(error)

    def around(self, items: Sequence[Any]) -> list[Any]:
        """`items` has one for each weight."""
        marked = _MarkedList(items)
        marked.before, marked.weights = self.before, self._weights
        return marked


class _MarkedList(list[Any]):
    before: Callable[[Any], None]
    weights: Sequence[Any]

    def __iter__(self) -> Iterator[Any]:
        for weight, item in zip(self.weights, super().__iter__(), strict=False):
            self.before(weight)
            yield item


@dataclass(slots=True)
class _Timeline:
    """Of one model."""

    stamps: dict[int, Sequence[int]]  # by the id of a weight
    outer: Sequence[int]
    latest: Sequence[int]
    thread_id: int
    stream: int


@guarded
def _timelines(weights: Sequence[Any]) -> list[_Timeline]:
    tracker, found = thread.tracker, []
    for replica, at in tracker.positions.items():
        session, outer = replica.session, at.attribution
        if not (at.owner and outer.payer.phase == "optimizer"):
            continue
        # A marker on one stream says nothing of the work on another device.
        gpu = tracker.gpus.get(replica)
        if isinstance(session, TorchSession) and all(gpus.gpu_of(x) == gpu for x in weights):
            stamps, stream = _stamps(session, outer, weights), tracker.stream_number(replica)
            found.append(_Timeline(stamps, outer.stamp, outer.stamp, tracker.thread_id, stream))
    return found


def _stamps(
    session: TorchSession, outer: Attribution, weights: Sequence[Any]
) -> dict[int, Sequence[int]]:
    holders, keys = session.weight_holders, list(map(id, weights))
    if any(key not in holders or ((node := holders[key]) and node.removed) for key in keys):
        thread.tracker.in_a_break(functools.partial(_look_up, session, keys))
    return {key: outer.in_update(holders[key]).stamp for key in keys}


def _look_up(session: TorchSession, keys: list[int]) -> None:
    """Another model's weights are noted too, so that they cause no further search."""
    known = session.weight_holders
    known |= dict.fromkeys([*known, *keys])
    known |= {key: node for key, (node, _) in session.holders().items() if isinstance(key, int)}
