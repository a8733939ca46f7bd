"""Add the edges that hold each segment between its two markers.

Within a segment only the ends need them. A node that reads nothing from its own segment is gated:
made to wait for the opening marker. A result that nothing in the segment reads is fenced: the
closing marker waits for it.
"""

from __future__ import annotations

from collections.abc import Sequence

from layerclock._frameworks.tensorflow.markers.analysis import Analysis, origin
from layerclock._frameworks.tensorflow.markers.dataflow import Dataflow, Node, Value
from layerclock._frameworks.tensorflow.markers.schedule import Segment
from layerclock._frameworks.tensorflow.op.op_library import MARKER


class Edges:
    """Call `open` for each segment in turn. Its marker also closes the segment before."""

    def __init__(self, flow: Dataflow, analysis: Analysis) -> None:
        self._flow, self._analysis = flow, analysis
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
        """A token that comes after all of these equal ones.

        A control edge between two GPUs would wait for the first one's stream.
        """
        joined, *others = tokens
        for token in others:
            (joined,) = self._flow.add("Maximum", [joined, token], T=token.dtype).outputs
        return joined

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
        marker.proto.device = segment.device
        return marker
