"""Put a function's working nodes in one order, and cut it wherever the time changes hands."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cache
from itertools import chain

from layerclock._tensorflow.frames import Frame, Kind, Place
from layerclock._tensorflow.session import Standings, locate, note_output, sessions
from layerclock._tensorflow.stamps import stamps_for_move
from layerclock._tensorflow.weave.analysis import Analysis, in_dependency_order, origin
from layerclock._tensorflow.weave.dataflow import Dataflow, Node, Value, Waypoint
from layerclock._tensorflow.weave.lanes import Lane, divide


@dataclass(eq=False)
class Segment:
    """A marker, and the nodes that run between it and the next."""

    standings: Standings
    stamps: list[int] = field(default_factory=list)
    imports: list[Value] = field(default_factory=list)  # other replicas' results, to wait for
    batch: list[Value] = field(default_factory=list)  # whose copy to the GPU is waited for
    nodes: list[Node] = field(default_factory=list)
    device: str = ""  # of the marker

    def add_caveat(self, caveat: str) -> None:
        for standing in self.standings.values():
            if standing.branch is not None:
                standing.branch.caveat = caveat


def schedule(
    flow: Dataflow,
    analysis: Analysis,
    context: Place,
    alone: Collection[Node],
    starts_with_data: bool,
) -> list[tuple[Lane, list[Segment]]]:
    """A lane's last segment is empty, and returns to `context`. Nodes in `alone` share none.

    With `starts_with_data` its first is empty too, and is the wait for the arguments.
    """
    everything = in_dependency_order(flow.nodes, analysis.working, _reached(flow, analysis))
    items = [item for item in everything if isinstance(item, Waypoint) or item in analysis.working]
    positions = {item: position for position, item in enumerate(items)}
    return [
        (lane, _cut(lane, context, alone, _imports(lane, analysis, positions), starts_with_data))
        for lane in divide(items, context)
    ]


def _cut(
    lane: Lane,
    context: Place,
    alone: Collection[Node],
    imports: Mapping[Node, list[Value]],
    starts_with_data: bool,
) -> list[Segment]:
    @cache
    def standings_at(place: Place) -> Standings:
        return {t: at for t, at in locate(place).items() if lane.replica in (None, t.replica)}

    segments = [Segment(standings_at(context))]

    def move(place: Place, enters: bool = False, cut: bool = False) -> None:
        new = standings_at(place)
        stamps = stamps_for_move(segments[-1].standings, new, place[-1] if enters else None)
        if segments[-1].nodes and (stamps or cut):
            segments.append(Segment(new))
        segments[-1].stamps += chain(*stamps.values())
        segments[-1].standings = new
        if enters:
            note_output(new, place[-1])

    if starts_with_data:
        move((*context, Frame(Kind.PHASE, phase="data")))
        segments.append(Segment(segments[-1].standings))
    previous = None
    for item in lane.items:
        if isinstance(item, Waypoint):
            move(item.place, item.enters)
            continue
        if item in imports:
            move((*item.place, Frame(Kind.PHASE, phase="reduce")))
            segments.append(Segment(segments[-1].standings, imports=imports[item]))
        move(item.place, cut=item in alone or previous in alone)
        segments[-1].nodes.append(item)
        previous = item
    move(context, cut=True)
    for segment in segments:
        segment.device = lane.device
    return segments


def _imports(
    lane: Lane, analysis: Analysis, positions: Mapping[Node | Waypoint, int]
) -> dict[Node, list[Value]]:
    """Before which nodes a replica waits for the others, and for what. That wait is `reduce`.

    Each wait takes in all that is needed later and comes earlier in the order, so there are few.
    """
    if lane.replica is None:
        return {}
    own = set(lane.items)
    needs = {
        node: {v for v in map(origin, analysis.reads(node)) if v.node in positions}
        for node in lane.items
        if isinstance(node, Node)
    }
    made_at = {
        v: positions[v.node] for vs in needs.values() for v in vs if v.node and v.node not in own
    }
    imports = {}
    for node, values in needs.items():
        if not made_at.keys().isdisjoint(values):
            ready = [value for value, position in made_at.items() if position < positions[node]]
            imports[node] = sorted(ready, key=lambda value: (made_at.pop(value), value.ref))
    return imports


def _reached(flow: Dataflow, analysis: Analysis) -> list[Waypoint]:
    """A call happened if it did work or a result of it is used, or the same holds for a callee."""
    used = {w for w in flow.waypoints if not analysis.live_values.isdisjoint(w.results)}
    places = {node.place for node in analysis.working} | {waypoint.place for waypoint in used}
    frames = {frame for place in places for frame in place}
    # A step begins with the model's call, even if only that call's gradient is ever needed.
    models = {f.serial for f in frames if f.subject and id(f.subject()) in sessions}
    frames |= {w.place[-1] for w in flow.waypoints if w.enters and w.place[-1].serial in models}
    return [w for w in flow.waypoints if w in used or (w.enters and w.place[-1] in frames)]
