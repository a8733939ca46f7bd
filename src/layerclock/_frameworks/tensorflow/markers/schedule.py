"""Put a function's working nodes in one order, and cut it wherever another layer pays."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cache
from itertools import chain

from layerclock._frameworks.tensorflow.markers.analysis import Analysis, in_dependency_order, origin
from layerclock._frameworks.tensorflow.markers.dataflow import Boundary, Dataflow, Node, Value
from layerclock._frameworks.tensorflow.markers.library import FunctionLibrary
from layerclock._frameworks.tensorflow.markers.replicas import ReplicaOps, divide
from layerclock._frameworks.tensorflow.session import locate, sessions
from layerclock._runtime.positions import Positions, note_output
from layerclock._runtime.scopes import Kind, Scope, Stack, nest
from layerclock._runtime.stamps import stamps_for_move


@dataclass(eq=False)
class Segment:
    """A marker, and the nodes that run between it and the next."""

    positions: Positions
    stamps: list[int] = field(default_factory=list)
    imports: list[Value] = field(default_factory=list)  # other replicas' results, to wait for
    batch: list[Value] = field(default_factory=list)  # whose copy to the GPU is waited for
    nodes: list[Node] = field(default_factory=list)
    device: str = ""  # of the marker

    def add_caveat(self, caveat: str) -> None:
        for position in self.positions.values():
            if position.attribution.row is not None:
                position.attribution.row.caveat = caveat


def has_moves(library: FunctionLibrary, name: str, context: Stack) -> bool:
    """Whether any time in this function belongs elsewhere than to its caller."""
    outside = locate(context)
    return any(stamps_for_move(outside, locate(nest(context, x))) for x in library.stacks(name))


def in_source_order(flow: Dataflow, analysis: Analysis) -> list[Node | Boundary]:
    """The nodes that do work, and the calls that happen."""
    everything = in_dependency_order(flow.nodes, analysis.working, reached(flow, analysis))
    return [item for item in everything if isinstance(item, Boundary) or item in analysis.working]


def schedule(
    flow: Dataflow,
    analysis: Analysis,
    context: Stack,
    alone: Collection[Node],
    starts_with_data: bool,
) -> list[tuple[ReplicaOps, list[Segment]]]:
    """The segments of each replica. The last is empty, and returns to `context`.

    Each node in `alone` gets a segment to itself. With `starts_with_data` the first is empty too,
    and is the wait for the arguments.
    """
    items = in_source_order(flow, analysis)
    ranks = {item: rank for rank, item in enumerate(items)}
    return [
        (ops, _cut(ops, context, alone, _imports(ops, analysis, ranks), starts_with_data, flow.xla))
        for ops in divide(items, context)
    ]


def _cut(
    replica_ops: ReplicaOps,
    context: Stack,
    alone: Collection[Node],
    imports: Mapping[Node, list[Value]],
    starts_with_data: bool,
    xla: bool,
) -> list[Segment]:
    @cache
    def positions_at(stack: Stack) -> Positions:
        if xla:  # markers between the updates would keep XLA from fusing the optimizer
            stack = tuple(scope for scope in stack if scope.kind is not Kind.UPDATE)
        return {r: at for r, at in locate(stack).items() if replica_ops.replica in (None, r.index)}

    segments = [Segment(positions_at(context))]

    def move(stack: Stack, enters: bool = False, cut: bool = False) -> None:
        new = positions_at(stack)
        stamps = stamps_for_move(segments[-1].positions, new, stack[-1] if enters else None)
        if segments[-1].nodes and (stamps or cut):
            segments.append(Segment(new))
        segments[-1].stamps += chain(*stamps.values())
        segments[-1].positions = new
        if enters and (scope := stack[-1]).subject:
            note_output(new, scope.subject(), scope.output_shape, scope.returns_input)

    if starts_with_data:
        move((*context, Scope(Kind.PHASE, phase="data")))
        segments.append(Segment(segments[-1].positions))
    previous = None
    for item in replica_ops.items:
        if isinstance(item, Boundary):
            move(item.stack, item.enters)
            continue
        if item in imports:
            move((*item.stack, Scope(Kind.PHASE, phase="reduce")))
            segments.append(Segment(segments[-1].positions, imports=imports[item]))
        move(item.stack, cut=item in alone or previous in alone)
        segments[-1].nodes.append(item)
        previous = item
    move(context, cut=True)
    for segment in segments:
        segment.device = replica_ops.device
    return segments


def _imports(
    replica_ops: ReplicaOps, analysis: Analysis, ranks: Mapping[Node | Boundary, int]
) -> dict[Node, list[Value]]:
    """Before which nodes a replica waits for the others, and for what. That wait is `reduce`.

    Each wait takes in all that is needed later and comes earlier in the order, so there are few.
    """
    if replica_ops.replica is None:
        return {}
    own = set(replica_ops.items)
    needs = {
        node: {v for v in map(origin, analysis.reads(node)) if v.node in ranks}
        for node in replica_ops.items
        if isinstance(node, Node)
    }
    made_at = {
        v: ranks[v.node] for vs in needs.values() for v in vs if v.node and v.node not in own
    }
    imports = {}
    for node, values in needs.items():
        if not made_at.keys().isdisjoint(values):
            ready = [value for value, rank in made_at.items() if rank < ranks[node]]
            imports[node] = sorted(ready, key=lambda value: (made_at.pop(value), value.ref))
    return imports


def reached(flow: Dataflow, analysis: Analysis) -> list[Boundary]:
    """A call happened if it did work or a result of it is used, or the same holds for a callee."""
    used = {w for w in flow.boundaries if not analysis.live_values.isdisjoint(w.results)}
    items: list[Node | Boundary] = [*analysis.working, *used]
    # In order, since a shared layer is listed under the first caller with which it is located.
    stacks = {item.stack: None for item in sorted(items, key=lambda item: item.order)}
    scopes = {scope for stack in stacks for scope in stack}
    # A step begins with a call from outside, even if only that call's gradient is ever needed.
    models = {scope.serial for scope in scopes if scope.subject and id(scope.subject()) in sessions}
    owners = (at.owner for stack in stacks for at in locate(stack).values())
    begun = models | {owner.serial for owner in owners if owner and owner.kind is Kind.LAYER}
    scopes |= {w.stack[-1] for w in flow.boundaries if w.enters and w.stack[-1].serial in begun}
    return [w for w in flow.boundaries if w in used or (w.enters and w.stack[-1] in scopes)]
