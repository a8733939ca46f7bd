"""Insert markers into a function, and into the branches and loops in which layers run."""

from __future__ import annotations

import gc
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import tensorflow as tf

from layerclock import _core
from layerclock._frameworks.tensorflow import private_tf
from layerclock._frameworks.tensorflow.markers.analysis import Analysis
from layerclock._frameworks.tensorflow.markers.control_edges import ControlEdges, GpuControlEdges
from layerclock._frameworks.tensorflow.markers.data_edges import DataEdges
from layerclock._frameworks.tensorflow.markers.dataflow import Dataflow, Node, Value
from layerclock._frameworks.tensorflow.markers.edges import Edges
from layerclock._frameworks.tensorflow.markers.gpu_graphs import await_batches, place_markers
from layerclock._frameworks.tensorflow.markers.labelling import labelled_copy
from layerclock._frameworks.tensorflow.markers.library import (
    CALLERS,
    FunctionLibrary,
    callees,
    flag,
    is_dataset_loop,
)
from layerclock._frameworks.tensorflow.markers.names import name_of_copy
from layerclock._frameworks.tensorflow.markers.replicas import replica_scope
from layerclock._frameworks.tensorflow.markers.schedule import Segment, has_moves, schedule
from layerclock._frameworks.tensorflow.op import compiler_hook
from layerclock._frameworks.tensorflow.op.compiler_hook import Program
from layerclock._runtime.scopes import Stack

_TOKEN = "layerclock_token"
_TOKEN_TYPE = tf.int32.as_datatype_enum


class Machine(NamedTuple):
    has_gpu: bool
    expects_gpu: bool  # for this function's steps


class Copy(NamedTuple):
    definitions: list[Any]  # callees first; none if the function needs no marker
    programs: list[Program]  # the functions in it that get their markers after XLA has fused them


def insert_markers(
    library: FunctionLibrary,
    name: str,
    context: Stack,
    machine: Machine,
    fused: bool,
    on_host: Sequence[int] = (),
) -> Copy:
    """The copy takes one more argument, the token, and returns what the function returns.

    `on_host` has the positions of the arguments that it has to copy to a GPU.
    """
    inserter = _Inserter(library, machine, fused)
    if has_moves(library, name, context):
        with _without_garbage_collection():
            if fused and flag(library.definition(name), "_XlaMustCompile"):
                inserter.label(name, context, used=None, takes_token=True)
            else:
                inserter.mark_with_same_results(name, context, on_host)
    return Copy(inserter.definitions, inserter.programs)


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """So many new objects would have the collector walk all of TensorFlow, again and again."""
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()


class _Inserter:
    def __init__(self, library: FunctionLibrary, machine: Machine, fused: bool) -> None:
        self._library, self._machine, self._fused = library, machine, fused
        self.definitions: list[Any] = []
        self.programs: list[Program] = []

    def label(
        self, name: str, context: Stack, used: Collection[int] | None, takes_token: bool
    ) -> str:
        """Return the name of a copy that gets its markers once XLA has scheduled it."""
        (*inner, definition), source = labelled_copy(
            self._library, name, context, used, takes_token
        )
        self.definitions += inner
        definition.signature.name = name
        self._add(definition, takes_token)
        self.programs.append(Program(source))
        compiler_hook.expect(definition.signature.name, self.programs[-1])
        return str(definition.signature.name)

    def mark_with_same_results(self, name: str, context: Stack, on_host: Sequence[int] = ()) -> str:
        """Return the name of a marked copy that returns no token, but waits for its last marker."""
        definition, token = self._mark(name, context, xla=False, used=None, on_host=on_host)
        definition.signature.control_output.append(_TOKEN)
        definition.control_ret[_TOKEN] = token.ref.partition(":")[0]
        return str(definition.signature.name)

    def _mark(
        self,
        name: str,
        context: Stack,
        xla: bool,
        used: Collection[int] | None,
        takes_token: bool = True,
        on_host: Sequence[int] = (),
    ) -> tuple[Any, Value]:
        """Return the marked copy of a function, and the token that leaves its last marker."""
        flow = Dataflow(self._library, name, context, xla)
        analysis = Analysis(flow, self._library, used)
        marked_inside = {node for node in analysis.working if self._calls_layers(node)}
        batch = [flow.arguments[index] for index in on_host]
        replicas = schedule(flow, analysis, context, marked_inside, starts_with_data=bool(batch))
        first_token = (
            Value(_TOKEN, _TOKEN_TYPE) if takes_token else flow.constant(_core.UNKNOWN_THREAD)
        )
        last_tokens = []
        if len(replicas) > 1 and any(replica_scope(node.stack) is None for node in marked_inside):
            raise ValueError("it calls strategy.run both directly and in a loop or branch")
        for replica_ops, segments in replicas:
            edges = self._edges(flow, analysis, segments, replica_ops.device, batch)
            token = first_token
            for segment in segments:
                token = edges.open(segment, token)
                for node in marked_inside.intersection(segment.nodes):
                    is_launch = not flow.xla and self._is_compiled(node)
                    if is_dataset_loop(node.proto):
                        self._lend_token(node, token)
                    elif is_launch and self._fused:
                        self._label_call(node, token, analysis)
                    elif is_launch and self._machine.expects_gpu:
                        self._withhold_token(node, analysis)
                    else:
                        token = self._thread_token(node, token, flow.xla, analysis)
            last_tokens.append(token)
        if len(last_tokens) > 1:
            token = edges.join(last_tokens)
        return self._add(flow.definition(), takes_token), token

    def _edges(
        self,
        flow: Dataflow,
        analysis: Analysis,
        segments: list[Segment],
        device: str,
        batch: list[Value],
    ) -> Edges:
        if flow.xla:
            return DataEdges(flow, analysis, segments, self._machine.expects_gpu)
        if not self._machine.has_gpu:
            return ControlEdges(flow, analysis)
        place_markers(segments, device)
        await_batches(segments, analysis, batch, device)
        return GpuControlEdges(flow, analysis)

    def _is_compiled(self, node: Node) -> bool:
        return node.op.endswith("PartitionedCall") and self._library.is_compiled(node.proto)

    def _label_call(self, node: Node, token: Value, analysis: Analysis) -> None:
        """The call has control edges to both its markers, so the token need not come back."""
        callee, takes_token = callees(node.proto)["f"], not self._machine.expects_gpu
        callee.name = self.label(callee.name, node.stack, analysis.live_outputs(node), takes_token)
        node.proto.op = CALLERS[node.op].stateful_type
        if takes_token:
            node.proto.attr["Tin"].list.type.append(_TOKEN_TYPE)
            node.inputs.append(token)

    def _withhold_token(self, node: Node, analysis: Analysis) -> None:
        """Under XLA the token would live on the GPU, and fetching it back would wait for the step.

        The call has control edges to both its markers. Those inside get their thread by stream.
        """
        callee = callees(node.proto)["f"]
        used = analysis.live_outputs(node)
        definition, _ = self._mark(callee.name, node.stack, True, used, takes_token=False)
        callee.name, node.proto.op = definition.signature.name, CALLERS[node.op].stateful_type

    def _calls_layers(self, node: Node) -> bool:
        references = callees(node.proto)
        references.pop("cond", None)  # a loop's condition has no result to carry the token
        return any(has_moves(self._library, each.name, node.stack) for each in references.values())

    def _lend_token(self, node: Node, token: Value) -> None:
        """A dataset loop runs its iterations in order anyway, so the body only captures it."""
        body = callees(node.proto)["f"]
        body.name = self.mark_with_same_results(body.name, node.stack)
        node.proto.attr["Targuments"].list.type.append(_TOKEN_TYPE)
        node.inputs.append(token)

    def _thread_token(self, node: Node, token: Value, xla: bool, analysis: Analysis) -> Value:
        """Make a call, branch or loop run marked copies, and pass the token through them."""
        proto, caller = node.proto, CALLERS[node.op]
        xla = xla or flag(proto, "_XlaMustCompile")
        used = None if caller.stateful_type == "While" else analysis.live_outputs(node)
        for role, reference in callees(proto).items():
            if role == "cond":
                definition = private_tf.FunctionDef()
                definition.CopyFrom(self._library.definition(reference.name))
                self._add(definition, takes_token=True)
            else:
                definition, last = self._mark(reference.name, node.stack, xla, used)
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

    def _add(self, definition: Any, takes_token: bool) -> Any:
        """Give a copy its own name and any extra argument, and add it to the definitions."""
        signature = definition.signature
        signature.name = name_of_copy(signature.name)
        signature.is_stateful = True
        if takes_token:
            signature.input_arg.add(name=_TOKEN, type=_TOKEN_TYPE)
            _append_scalar_shape(definition, "_input_shapes")
        self.definitions.append(definition)
        return definition


def _append_scalar_shape(proto: Any, attr: str) -> None:
    if attr in proto.attr and proto.attr[attr].list.shape:
        proto.attr[attr].list.shape.add()
