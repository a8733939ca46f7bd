"""The moves that recur in every step of a Keras loop, worked out once."""

from __future__ import annotations

from typing import Any, NamedTuple

from layerclock._patching import Function
from layerclock._tensorflow.cursor import EagerCursor
from layerclock._tensorflow.frames import Frame, Kind, Place, Visit
from layerclock._tensorflow.session import Session, Standings, guarded, locate
from layerclock._tensorflow.stamps import Stamps, stamps_for_move

_MAX_HOPS = 64  # every batch may have a new shape


class _Hop(NamedTuple):
    """Into a frame, and back out of it."""

    visit: Visit
    standings: Standings
    entering: Stamps
    leaving: Stamps


def call_inside(
    session: Session,
    cursor: EagerCursor,
    kind: Kind,
    facts: dict[str, Any],
    function: Function,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """As `Inside` would for a frame with these `facts`, whose own ops have no gradient."""
    outer, outside = cursor.visit, cursor.standings
    key = (outer.place, kind, *facts.values())
    hop = session.hops.get(key) or _work_out(session, key, outer.place, kind, facts)
    if hop is None:
        return function(*args, **kwargs)
    try:
        cursor.visit, cursor.standings = hop.visit, hop.standings
        cursor.write(hop.entering)
        result = function(*args, **kwargs)
        cursor.visit, cursor.standings = outer, outside
        cursor.write(hop.leaving)
    except BaseException:
        cursor.move(Visit.next(outer.place, cursor.within), True)
        raise
    if not outside:
        cursor.collect_if_between_steps()
    return result


@guarded
def _work_out(
    session: Session, key: tuple[Any, ...], outer: Place, kind: Kind, facts: dict[str, Any]
) -> _Hop:
    frame = Frame(kind, session.tree.root.layer, **facts)
    visit = Visit.next((*outer, frame), (), enters=True)
    outside, inside = locate(outer), locate(visit.place)
    hop = _Hop(
        visit, inside, stamps_for_move(outside, inside, frame), stamps_for_move(inside, outside)
    )
    if len(session.hops) >= _MAX_HOPS:
        session.hops.clear()
    session.hops[key] = hop
    return hop
