"""Charge an optimizer's time to layers, where it updates one weight after the other.

Its loop gets a list of the weights that writes a marker as it hands each out. No op changes.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import pairwise
from operator import attrgetter
from typing import Any

from torch.compiler import is_compiling

from layerclock import _core
from layerclock._frameworks.patching import Function, Patch
from layerclock._frameworks.torch import gpus, private_torch
from layerclock._frameworks.torch.session import TorchSession, sessions
from layerclock._frameworks.torch.tracker import thread
from layerclock._runtime.registry import guarded, stop_timing

_MOST_PLANS = 1024  # there may be an optimizer for each weight
_LARGE = 2**20  # elements of a weight whose temporaries take long to free
_is_removed = attrgetter("removed")
_followed: dict[type, int] = {}  # with the state of the registry when its hooks were put in


@guarded
def follow(optimizer: Any) -> None:
    """Before its step. Only `costs=True` needs to hear of the errors of a fused update."""
    if sessions and _followed.get(kind := type(optimizer)) != sessions.changes:
        _followed[kind] = sessions.changes
        sessions.install(_install, kind, any(each.counter for each in list(sessions.values())))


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
    if not (cuts := _cuts(args, kwargs)):
        return _run_marked(original, args, kwargs)
    for start, stop in pairwise((0, *cuts, len(args[0]))):
        part = [each[start:stop] if isinstance(each, list) else each for each in args]
        _run_marked(original, part, kwargs)
        for whole, piece in zip(args, part, strict=True):
            if isinstance(whole, list):  # SGD leaves its first momentum in one
                whole[start:stop] = piece
    return None


def _run_marked(original: Function, args: Any, kwargs: Any) -> Any:
    with Markers(args[0]) as markers:
        return _run(original, (markers.around(args[0]), *args[1:]), kwargs)


@guarded
def _cuts(args: Any, kwargs: Any) -> list[int]:
    """Where the loop returns and is called again: after each large weight on the CPU.

    Otherwise that weight's temporaries would be freed in the next one's time.
    """
    weights, lengths = args[0], {len(each) for each in args if isinstance(each, list)}
    if lengths - {0, len(weights)} or any(isinstance(each, list) for each in kwargs.values()):
        return []  # it is unclear which items belong to which weight
    return [n for n, each in enumerate(weights[:-1], 1) if each.numel() >= _LARGE and each.is_cpu]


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
        if at.owner and outer.payer.phase == "optimizer" and isinstance(session, TorchSession):
            plans, key = session.update_plans, (outer, tracker.gpus.get(replica), *map(id, weights))
            if key not in plans or any(map(_is_removed, plans[key][1])):
                tracker.in_a_break(functools.partial(_plan, session, key, weights))
            stamps, stream = plans[key][0], tracker.stream_number(replica)
            found.append(_Timeline(stamps, outer.stamp, outer.stamp, tracker.thread_id, stream))
    return found


def _plan(session: TorchSession, key: tuple[Any, ...], weights: Sequence[Any]) -> None:
    """Which weights have a gradient may vary from step to step, so the model is seldom searched."""
    (outer, gpu, *ids), holders = key, session.weight_holders
    if any(each not in holders or ((node := holders[each]) and node.removed) for each in ids):
        holders |= dict.fromkeys([*holders, *ids])  # another model's weights stay None
        holders |= {each: node for each, (node, _) in session.holders().items()}
    # A marker on one stream says nothing of the work on another device.
    ids = ids if all(gpus.gpu_of(each) == gpu for each in weights) else []
    if len(session.update_plans) >= _MOST_PLANS:
        session.update_plans.clear()
    stamps = {each: outer.in_update(holders[each]).stamp for each in ids}
    session.update_plans[key] = stamps, {node for each in ids if (node := holders[each])}
