"""Weave markers into a function, and into the branches and loops in which layers run."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import tensorflow as tf

from layerclock._tensorflow import private_tf
from layerclock._tensorflow.frames import Place, nest
from layerclock._tensorflow.session import locate
from layerclock._tensorflow.stamps import stamps_for_move
from layerclock._tensorflow.weave.analysis import Analysis
from layerclock._tensorflow.weave.control_edges import ControlEdges
from layerclock._tensorflow.weave.data_edges import DataEdges
from layerclock._tensorflow.weave.dataflow import Dataflow, Node, Value
from layerclock._tensorflow.weave.lanes import replica_frame
from layerclock._tensorflow.weave.library import CALLERS, Library, callees, flag, is_dataset_loop
from layerclock._tensorflow.weave.names import name_of_copy
from layerclock._tensorflow.weave.schedule import schedule

_TOKEN = "layerclock_token"
_TOKEN_TYPE = tf.int32.as_datatype_enum


def weave(library: Library, name: str, context: Place) -> list[Any]:
    """The definitions of a function's twin, callees first. Empty if there is nothing to mark.

    The twin takes one more argument, the token, and returns what the function returns.
    """
    weaver = _Weaver(library)
    if weaver.has_moves(name, context):
        weaver.weave_keeping_results(name, context)
    return weaver.definitions


class _Weaver:
    def __init__(self, library: Library) -> None:
        self._library = library
        self.definitions: list[Any] = []

    def has_moves(self, name: str, context: Place) -> bool:
        """Whether any time in this function belongs elsewhere than to its caller."""
        outside = locate(context)
        return any(
            stamps_for_move(outside, locate(nest(context, place)))
            for place in self._library.places(name)
        )

    def weave_keeping_results(self, name: str, context: Place) -> str:
        """Return the name of a marked copy that returns no token, but waits for its last marker."""
        definition, token = self._weave(name, context, xla=False, used=None)
        definition.signature.control_output.append(_TOKEN)
        definition.control_ret[_TOKEN] = token.ref.partition(":")[0]
        return str(definition.signature.name)

    def _weave(
        self, name: str, context: Place, xla: bool, used: Collection[int] | None
    ) -> tuple[Any, Value]:
        """Return the marked copy of a function, and the token that leaves its last marker."""
        flow = Dataflow(self._library, name, context, xla)
        analysis = Analysis(flow, self._library, used)
        marked_inside = {node for node in analysis.working if self._calls_layers(node)}
        first_token, last_tokens = Value(_TOKEN, _TOKEN_TYPE), []
        lanes = schedule(flow, analysis, context, marked_inside)
        if len(lanes) > 1 and any(replica_frame(node.place) is None for node in marked_inside):
            raise ValueError("it calls strategy.run both directly and in a loop or branch")
        for lane, segments in lanes:
            edges = (DataEdges if flow.xla else ControlEdges)(flow, analysis, segments, lane.device)
            token = first_token
            for segment in segments:
                token = edges.open(segment, token)
                for node in marked_inside.intersection(segment.nodes):
                    if is_dataset_loop(node.proto):
                        self._lend_token(node, token)
                    else:
                        token = self._thread_token(node, token, flow.xla, analysis)
            last_tokens.append(token)
        if len(last_tokens) > 1:
            token = edges.join(last_tokens)
        return self._taking_token(flow.definition()), token

    def _calls_layers(self, node: Node) -> bool:
        references = callees(node.proto)
        references.pop("cond", None)  # a loop's condition has no result to carry the token
        return any(self.has_moves(each.name, node.place) for each in references.values())

    def _lend_token(self, node: Node, token: Value) -> None:
        """The turns of a dataset loop follow each other anyway, so the body only captures it."""
        body = callees(node.proto)["f"]
        body.name = self.weave_keeping_results(body.name, node.place)
        node.proto.attr["Targuments"].list.type.append(_TOKEN_TYPE)
        node.inputs.append(token)

    def _thread_token(self, node: Node, token: Value, xla: bool, analysis: Analysis) -> Value:
        """Make a call, branch or loop run marked copies, and pass the token through them."""
        proto, caller = node.proto, CALLERS[node.op]
        xla = xla or flag(proto, "_XlaMustCompile")
        live = {index for index, value in enumerate(node.outputs) if value in analysis.live_values}
        used = None if caller.stateful_type == "While" else live
        for role, reference in callees(proto).items():
            if role == "cond":
                definition = private_tf.FunctionDef()
                definition.CopyFrom(self._library.definition(reference.name))
                self._taking_token(definition)
            else:
                definition, last = self._weave(reference.name, node.place, xla, used)
                definition.signature.output_arg.add(name=f"{_TOKEN}_out", type=_TOKEN_TYPE)
                definition.ret[f"{_TOKEN}_out"] = last.ref
            reference.name = definition.signature.name

        proto.op = caller.stateful_type
        for types in {caller.input_types, caller.output_types}:
            proto.attr[types].list.type.append(_TOKEN_TYPE)
        for shapes in ("output_shapes", "_output_shapes"):
            _append_scalar_shape(proto, shapes)
        proto.ClearField("experimental_type")
        node.inputs.append(token)
        return Value(f"{proto.name}:output:{len(node.outputs)}", _TOKEN_TYPE, node)

    def _taking_token(self, definition: Any) -> Any:
        """Give a copy its own name and the extra argument, and add it to the twin."""
        signature = definition.signature
        signature.name = name_of_copy(signature.name)
        signature.is_stateful = True
        signature.input_arg.add(name=_TOKEN, type=_TOKEN_TYPE)
        _append_scalar_shape(definition, "_input_shapes")
        self.definitions.append(definition)
        return definition


def _append_scalar_shape(proto: Any, attr: str) -> None:
    if attr in proto.attr and proto.attr[attr].list.shape:
        proto.attr[attr].list.shape.add()
