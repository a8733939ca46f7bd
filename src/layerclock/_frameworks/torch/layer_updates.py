"""Charge an optimizer's time to layers, where it updates one weight after the other.

Its loop gets a list of the weights that writes a marker as it hands each out. No op changes.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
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
    if not (args and type(args[0]) is list and (timelines := _timelines(args[0]))):
        return _run(original, args, kwargs)
    weights = _MarkedWeights(args[0], timelines)
    try:
        return _run(original, (weights, *args[1:]), kwargs)
    finally:
        weights.mark(-1)


class _Timeline:
    """Where one model's markers go, and the stamp for each weight. The last is for after them."""

    def __init__(self, stamps: list[Sequence[int]], thread_id: int, stream: int) -> None:
        self.stamps, self.thread_id, self.stream = stamps, thread_id, stream
        self.latest = stamps[-1]


class _MarkedWeights(list[Any]):
    def __init__(self, weights: list[Any], timelines: list[_Timeline]) -> None:
        super().__init__(weights)
        self._timelines = timelines

    def __iter__(self) -> Iterator[Any]:
        for index, weight in enumerate(super().__iter__()):
            self.mark(index)
            yield weight

    def mark(self, index: int) -> None:
        try:
            for timeline in self._timelines:
                if (stamp := timeline.stamps[index]) is not timeline.latest:
                    timeline.latest = stamp
                    _core.write(stamp, timeline.thread_id, timeline.stream)
        except Exception as error:
            stop_timing(error)


@guarded
def _timelines(weights: list[Any]) -> list[_Timeline]:
    tracker, found = thread.tracker, []
    for replica, at in tracker.positions.items():
        session, outer = replica.session, at.attribution
        if not (at.owner and outer.payer.phase == "optimizer"):
            continue
        # A marker on one stream says nothing of the work on another device.
        gpu = tracker.gpus.get(replica)
        if isinstance(session, TorchSession) and all(gpus.gpu_of(x) == gpu for x in weights):
            stamps = [*_stamps(session, outer, weights), outer.stamp]
            found.append(_Timeline(stamps, tracker.thread_id, tracker.stream_number(replica)))
    return found


def _stamps(session: TorchSession, outer: Attribution, weights: list[Any]) -> list[Sequence[int]]:
    holders = session.weight_holders
    if any(id(x) not in holders or ((node := holders[id(x)]) and node.removed) for x in weights):
        thread.tracker.in_a_break(functools.partial(_look_up, session, weights))
    return [outer.in_update(holders[id(each)]).stamp for each in weights]


def _look_up(session: TorchSession, weights: list[Any]) -> None:
    """Another model's weights are noted too, so that they cause no further search."""
    known = session.weight_holders
    known |= dict.fromkeys([*known, *map(id, weights)])
    known |= {key: node for key, (node, _) in session.holders().items() if isinstance(key, int)}
