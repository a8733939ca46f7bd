"""Add the edges that hold each segment between its two markers.

Within a segment only the ends need them. A node that reads nothing from its own segment is gated:
made to wait for the opening marker. A result that nothing in the segment reads is fenced: the
closing marker waits for it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import tensorflow as tf

from layerclock._tensorflow.op_library import MARKER
from layerclock._tensorflow.weave.analysis import RESOURCE, SMALL, Analysis, origin
from layerclock._tensorflow.weave.dataflow import Dataflow, Node, Value
from layerclock._tensorflow.weave.library import CALLERS
from layerclock._tensorflow.weave.schedule import Segment

_NOT_ARRAYS_IN_XLA = {dtype.as_datatype_enum for dtype in (tf.resource, tf.string, tf.variant)}
_VARIABLE_UPDATES = ("Assign", "ResourceApply", "ResourceScatter", "ResourceSparseApply")


class Edges:
    """Call `open` for each segment in turn. Its marker also closes the segment before."""

    def __init__(
        self, flow: Dataflow, analysis: Analysis, segments: Sequence[Segment], device: str
    ) -> None:
        self._flow, self._analysis, self._device = flow, analysis, device
        self._last_nodes: list[Node] = []
        self._last_values: list[Value] = []

    def open(self, segment: Segment, token: Value) -> Value:
        """Add the segment's marker, and return its token."""
        members = set(segment.nodes)
        needs = {node: self._needs(node) for node in segment.nodes}
        first = [n for n in segment.nodes if not any(v.node in members for v in needs[n])]
        read = {value for node in segment.nodes if self._shows_end(node) for value in needs[node]}
        token = self._connect(segment, first, token)

        self._last_values = [
            value
            for node in segment.nodes
            for value in node.outputs
            if value in self._analysis.live_values and value not in read
        ]
        self._last_nodes = [node for node in segment.nodes if read.isdisjoint(node.outputs)]
        return token

    def join(self, tokens: Sequence[Value]) -> Value:
        """A token that comes after all of these."""
        return self._marker(Segment({}), tokens[0], (), tokens[1:]).outputs[0]

    def _needs(self, node: Node) -> list[Value]:
        """The tensors without which `node` can neither start nor finish."""
        return [origin(value) for value in self._analysis.reads(node)]

    def _shows_end(self, node: Node) -> bool:
        """Whether a marker can wait for `node`, and so for all that it needs."""
        return True

    def _connect(self, segment: Segment, first: Sequence[Node], token: Value) -> Value:
        raise NotImplementedError

    def _marker(
        self, segment: Segment, token: Value, passed: Sequence[Value], awaited: Sequence[Value]
    ) -> Node:
        marker = self._flow.add(
            MARKER,
            [token, *passed, *awaited],
            Tpassed=[value.dtype for value in passed],
            Tawaited=[value.dtype for value in awaited],
            stamps=segment.stamps,
        )
        marker.proto.device = self._device
        return marker


class ControlEdges(Edges):
    """For TensorFlow's own executor: no tensor goes through a marker.

    Grappler does not fuse an op that has a control edge, so the edges go to identities beside it.
    """

    def _needs(self, node: Node) -> list[Value]:
        # A call, branch or loop is taken apart, and its parts run as their own inputs arrive.
        return [] if node.op in CALLERS else super()._needs(node)

    def _connect(self, segment: Segment, first: Sequence[Node], token: Value) -> Value:
        flow = self._flow
        marker = self._marker(segment, token, (), ())
        marker.proto.attr["_XlaCompile"].b = False  # a cluster would drop its control edges
        fences = (flow.identity(value).node for value in (*self._last_values, *segment.imports))
        marker.after += [fence for fence in fences if fence is not None]
        live = self._analysis.live_values
        marker.after += [
            n for n in self._last_nodes if n.op in CALLERS or live.isdisjoint(n.outputs)
        ]

        gates: dict[Value, Value] = {}
        for node in first:
            indices = [] if node.op in CALLERS else self._analysis.replaceable_inputs(node)
            if not indices:
                node.after.append(marker)
                continue
            index = next((i for i in indices if node.inputs[i] in gates), indices[0])
            value = node.inputs[index]
            if value not in gates:
                gates[value] = flow.identity(value, [marker], node.proto.device)
            node.inputs[index] = gates[value]
        return marker.outputs[0]


class DataEdges(Edges):
    """For XLA, which drops control edges."""

    def __init__(
        self, flow: Dataflow, analysis: Analysis, segments: Sequence[Segment], device: str
    ) -> None:
        super().__init__(flow, analysis, segments, device)
        self._handovers = _handovers(analysis, segments)
        self._previous: Segment | None = None
        self._stored: dict[Value, int] = {}  # what a fence has put in memory, oldest first
        self._latest: dict[Value, Value] = {}  # a tensor as the last marker handed it on

    def _shows_end(self, node: Node) -> bool:
        return _updated_dtype(node) is not None or any(map(_is_array, node.outputs))

    def _connect(self, segment: Segment, first: Sequence[Node], token: Value) -> Value:
        fenced = [value for value in self._last_values if _is_array(value)]
        # Unless they come out of a marker, XLA computes these again inside their readers' fusions.
        handovers = self._handovers.get(self._previous, {})
        ends = set(fenced)
        passed = {value: None for value, to_other in handovers.items() if to_other or value in ends}
        for value in (*fenced, *passed):
            self._stored.setdefault(value, len(self._stored))
        selected = self._choose_gates(segment, first, passed)
        self._previous = segment
        awaited = [value for value in fenced if value not in passed] + list(self._side_effects())

        current = [self._latest.get(value, value) for value in passed]
        token, *handed_on = self._marker(segment, token, current, awaited).outputs
        self._latest.update(zip(passed, handed_on, strict=True))
        # A marker counts as overwriting what it passes. Reading the old tensor would cost a copy.
        for node in segment.nodes:
            for index in self._analysis.replaceable_inputs(node):
                node.inputs[index] = self._latest.get(
                    origin(node.inputs[index]), node.inputs[index]
                )
        self._select(selected, token)
        return token

    def _choose_gates(
        self, segment: Segment, first: Sequence[Node], passed: dict[Value, None]
    ) -> list[tuple[Node, int]]:
        """Add a stored input to `passed`, which is free. Else return the least input, to select."""
        selected = []
        for node in first:
            options = {
                origin(node.inputs[index]): index
                for index in self._analysis.replaceable_inputs(node)
                if _is_array(node.inputs[index])
            }
            if not passed.keys().isdisjoint(options):
                continue
            if stored := [value for value in options if value in self._stored]:
                passed[max(stored, key=self._stored.__getitem__)] = None
            elif options:
                selected.append((node, options[min(options, key=lambda value: value.size)]))
            elif any(value.size > SMALL for value in node.outputs):
                _add_caveat(segment, f"under XLA, its {node.op} may be charged to an earlier layer")
        return selected

    def _select(self, inputs: Sequence[tuple[Node, int]], token: Value) -> None:
        """Gate with `x if token >= 0 else 0`, which is always x.

        Passing a weight through a marker would copy it, at a moment that no marker controls.
        A select is fused into its reader, or at worst copies within the segment.
        """
        if not inputs:
            return
        flow = self._flow
        (zero,) = flow.add("ZerosLike", [token], T=token.dtype).outputs
        (always,) = flow.add("GreaterEqual", [token, zero], T=token.dtype).outputs
        gates: dict[Value, Value] = {}
        for node, index in inputs:
            value = node.inputs[index]
            if value not in gates:
                (zeros,) = flow.add("ZerosLike", [value], T=value.dtype).outputs
                (gates[value],) = flow.add("Select", [always, value, zeros], T=value.dtype).outputs
            node.inputs[index] = gates[value]

    def _side_effects(self) -> Iterator[Value]:
        """Tensors that show the end of the last segment's nodes that have no array to fence."""
        live = self._analysis.live_values
        for node in self._last_nodes:
            if (dtype := _updated_dtype(node)) is not None:
                yield self._flow.add(
                    "ReadVariableOp", node.inputs[:1], [node], dtype=dtype
                ).outputs[0]
            elif not any(_is_array(value) and value in live for value in node.outputs):
                yield from [value for value in node.outputs if _is_array(value)][:1]


def _handovers(
    analysis: Analysis, segments: Sequence[Segment]
) -> dict[Segment | None, dict[Value, bool]]:
    """Each segment's results that later segments read, and whether another layer is a reader."""
    home = {node: segment for segment in segments for node in segment.nodes}
    result: dict[Segment | None, dict[Value, bool]] = {}
    for node, segment in home.items():
        for index in analysis.replaceable_inputs(node):
            value = origin(node.inputs[index])
            maker = home.get(value.node) if value.node else None
            if maker is not None and maker is not segment and _is_array(value):
                values = result.setdefault(maker, {})
                values[value] = values.get(value, False) or _layers(maker) != _layers(segment)
    return result


def _layers(segment: Segment) -> list[tuple[int, ...]]:
    return [standing.layers for standing in segment.standings.values()]


def _is_array(value: Value) -> bool:
    return value.dtype not in _NOT_ARRAYS_IN_XLA


def _updated_dtype(node: Node) -> int | None:
    """The dtype of the variable that `node` updates, if it updates one."""
    if node.op.startswith(_VARIABLE_UPDATES) and node.inputs[0].dtype == RESOURCE:
        return int(node.proto.attr["dtype" if "dtype" in node.proto.attr else "T"].type)
    return None


def _add_caveat(segment: Segment, caveat: str) -> None:
    for standing in segment.standings.values():
        if standing.branch is not None:
            standing.branch.caveat = caveat
