"""Put a function's working nodes in one order, and cut it wherever the time changes hands."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cache

from layerclock._tensorflow.frames import Place
from layerclock._tensorflow.session import Standings, locate, note_output, stamps_for_move
from layerclock._tensorflow.weave.analysis import Analysis, in_dependency_order
from layerclock._tensorflow.weave.dataflow import Dataflow, Node, Waypoint


@dataclass(eq=False)
class Segment:
    """A marker's stamps, and the nodes that run between that marker and the next."""

    stamps: list[int] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    standings: Standings = field(default_factory=dict)


def schedule(
    flow: Dataflow, analysis: Analysis, context: Place, alone: Collection[Node]
) -> list[Segment]:
    """The last segment has no nodes, and returns to `context`. Nodes in `alone` share none."""
    standings_at = cache(locate)
    segments = [Segment(standings=standings_at(context))]

    def move(place: Place, enters: bool = False, cut: bool = False) -> None:
        old, new = segments[-1].standings, standings_at(place)
        stamps = stamps_for_move(old, new, place[-1] if enters else None)
        if segments[-1].nodes and (stamps or cut):
            segments.append(Segment())
        segments[-1].stamps += stamps
        segments[-1].standings = new
        if enters:
            note_output(new, place[-1])

    waypoints = _waypoints_reached(flow, analysis)
    previous = None
    for item in in_dependency_order(flow.nodes, analysis.working, waypoints):
        if isinstance(item, Waypoint):
            move(item.place, item.enters)
        elif item in analysis.working:
            move(item.place, cut=item in alone or previous in alone)
            segments[-1].nodes.append(item)
            previous = item
    move(context, cut=True)
    return segments


def _waypoints_reached(flow: Dataflow, analysis: Analysis) -> list[Waypoint]:
    """A call happened if it did work or a result of it is used, or the same holds for a callee."""
    used = {w for w in flow.waypoints if not analysis.live_values.isdisjoint(w.results)}
    places = {node.place for node in analysis.working} | {waypoint.place for waypoint in used}
    frames = {frame for place in places for frame in place}
    return [w for w in flow.waypoints if w in used or (w.enters and w.place[-1] in frames)]
