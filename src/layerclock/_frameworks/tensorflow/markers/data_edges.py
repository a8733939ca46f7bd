"""Hold segments between markers under XLA, which drops control edges."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import tensorflow as tf

from layerclock._frameworks.tensorflow.markers.analysis import RESOURCE, SMALL, Analysis, origin
from layerclock._frameworks.tensorflow.markers.dataflow import Dataflow, Node, Value
from layerclock._frameworks.tensorflow.markers.edges import Edges
from layerclock._frameworks.tensorflow.markers.schedule import Segment

_NOT_ARRAYS_IN_XLA = {dtype.as_datatype_enum for dtype in (tf.resource, tf.string, tf.variant)}
_VARIABLE_UPDATES = ("Assign", "ResourceApply", "ResourceScatter", "ResourceSparseApply")
# On the CPU, XLA turns one input of these around first, in a kernel that needs none of the others.
# On a GPU cuDNN takes them as they are, and a select before it would be a copy.
_REARRANGING = ("BackpropInput", "BackpropInputV2", "BackpropFilter", "BackpropFilterV2")
# XLA first searches the forward input for its maxima, which needs no gradient.
_SEARCHING = ("MaxPoolGrad", "MaxPoolGradV2", "MaxPool3DGrad")


class DataEdges(Edges):
    """A marker takes tensors as operands, and hands those on that later segments read."""

    def __init__(
        self, flow: Dataflow, analysis: Analysis, segments: Sequence[Segment], on_gpu: bool
    ) -> None:
        super().__init__(flow, analysis)
        self._on_gpu = on_gpu
        self._handovers = _handovers(analysis, segments)
        self._previous: Segment | None = None
        self._stored: dict[Value, int] = {}  # what a marker has put in memory, oldest first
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
        """XLA may start an op before its marker, so make one of its inputs depend on the marker.

        An input that is in memory anyway is added to `passed`: the newest, as XLA may still read
        the older ones. Failing that the smallest is returned, to go through a select.
        """
        members, unanchored = set(segment.nodes), set(first)
        selected = []
        for node in segment.nodes:
            outside = {
                value: index
                for index in self._analysis.replaceable_inputs(node)
                if _is_array(value := origin(node.inputs[index])) and value.node not in members
            }
            if node in unanchored and passed.keys().isdisjoint(outside):
                if stored := [value for value in outside if value in self._stored]:
                    passed[max(stored, key=self._stored.__getitem__)] = None
                elif outside:
                    selected.append((node, outside.pop(min(outside, key=lambda v: v.size))))
                elif any(value.size > SMALL for value in node.outputs):
                    _add_caveat(segment, f"its {node.op}")
            if node.op.endswith(_REARRANGING) and not self._on_gpu:
                selected += [(node, i) for value, i in outside.items() if value not in passed]
            if node.op in _SEARCHING and (searched := origin(node.inputs[0])) in outside:
                if searched in self._stored:
                    passed[searched] = None
                else:
                    selected.append((node, 0))
                _add_caveat(segment, "filling its gradient's scratch tensors")
            if node.op.endswith("While") and any(map(self._is_blank_list, node.inputs)):
                _add_caveat(segment, "zeroing its loop's buffers")
        return selected

    def _is_blank_list(self, value: Value) -> bool:
        return not _is_array(value) and origin(value).node in self._analysis.static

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
    return [position.attribution.payer.layers for position in segment.positions.values()]


def _is_array(value: Value) -> bool:
    return value.dtype not in _NOT_ARRAYS_IN_XLA


def _updated_dtype(node: Node) -> int | None:
    """The dtype of the variable that `node` updates, if it updates one."""
    if node.op.startswith(_VARIABLE_UPDATES) and node.inputs[0].dtype == RESOURCE:
        return int(node.proto.attr["dtype" if "dtype" in node.proto.attr else "T"].type)
    return None


def _add_caveat(segment: Segment, work: str) -> None:
    """Work that needs no tensor cannot be made to wait for a marker."""
    segment.add_caveat(f"under XLA, {work} may be charged to earlier rows")
