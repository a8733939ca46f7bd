"""Hold segments between markers under TensorFlow's own executor."""

from __future__ import annotations

from collections.abc import Sequence

from layerclock._tensorflow.weave.dataflow import Node, Value
from layerclock._tensorflow.weave.edges import Edges
from layerclock._tensorflow.weave.library import CALLERS
from layerclock._tensorflow.weave.schedule import Segment


class ControlEdges(Edges):
    """No tensor goes through a marker.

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
