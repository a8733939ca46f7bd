"""Cache the records for entering and leaving the scopes that every step of `fit` repeats."""

from __future__ import annotations

from typing import Any, NamedTuple

from layerclock._frameworks.patching import Function
from layerclock._frameworks.tensorflow.hooks.op_groups import OpGroup
from layerclock._frameworks.tensorflow.hooks.trackers import EagerTracker
from layerclock._frameworks.tensorflow.session import TensorFlowSession, locate
from layerclock._runtime.positions import Positions
from layerclock._runtime.registry import guarded
from layerclock._runtime.scopes import Kind, Scope
from layerclock._runtime.stamps import Stamps, stamps_for_move

_MAX_TRANSITIONS = 64  # every batch may have a new shape


class _Transition(NamedTuple):
    """Into a scope, and back out of it."""

    group: OpGroup
    positions: Positions
    entering: Stamps
    leaving: Stamps


def call_inside(
    session: TensorFlowSession,
    tracker: EagerTracker,
    kind: Kind,
    facts: dict[str, Any],
    function: Function,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """Call `function` inside a scope with these `facts`. Its own ops must have no gradient."""
    outer, outside = tracker.group, tracker.positions
    key = (outer.stack, kind, *facts.values())
    transition = session.transitions.get(key) or _work_out(session, key, facts)
    if transition is None:
        return function(*args, **kwargs)
    try:
        tracker.group = transition.group
        tracker.record(transition.positions, transition.entering)
        result = function(*args, **kwargs)
        tracker.group = outer
        tracker.record(outside, transition.leaving)
    except BaseException:
        tracker.move(OpGroup.next(outer.stack, tracker.within), True)
        raise
    if not outside:
        tracker.collect_if_between_steps()
    return result


@guarded
def _work_out(session: TensorFlowSession, key: Any, facts: dict[str, Any]) -> _Transition:
    outer, kind, *_ = key
    scope = Scope(kind, session.model, **facts)
    group = OpGroup.next((*outer, scope), (), enters=True)
    outside, inside = locate(outer), locate(group.stack)
    transition = _Transition(
        group, inside, stamps_for_move(outside, inside, scope), stamps_for_move(inside, outside)
    )
    if len(session.transitions) >= _MAX_TRANSITIONS:
        session.transitions.clear()
    session.transitions[key] = transition
    return transition
