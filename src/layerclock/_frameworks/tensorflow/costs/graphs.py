"""Walk a traced function with the shapes of a real batch, and enter its ops in a ledger.

Nothing of the step runs. A loop is walked as often as it would run, and a branch as it is taken.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from layerclock._frameworks.tensorflow.costs import containers
from layerclock._frameworks.tensorflow.costs.entries import COUNTED_PHASES, UNREADABLE, OpLedger
from layerclock._frameworks.tensorflow.costs.formulas import SHAPE_QUERIES, VIEWS
from layerclock._frameworks.tensorflow.costs.operands import Operand, sizes_of
from layerclock._frameworks.tensorflow.costs.shapes import Shapes, TracedOp
from layerclock._frameworks.tensorflow.markers.analysis import (
    Analysis,
    CycleError,
    in_dependency_order,
)
from layerclock._frameworks.tensorflow.markers.dataflow import Boundary, Dataflow, Node, Value
from layerclock._frameworks.tensorflow.markers.library import CALLERS, FunctionLibrary, callees
from layerclock._frameworks.tensorflow.markers.schedule import reached
from layerclock._model.records import Payer
from layerclock._runtime.scopes import Stack

_MOST_OPS = 500_000  # about ten seconds
_UNKNOWN_LOOP = "a loop whose length depends on the data"
_UNKNOWN_BRANCH = "a branch that depends on the data"
_LONG_LOOP = "a very long loop"

_Used = frozenset[int] | None  # the positions of the results that are read; None for all


class _Body(NamedTuple):
    flow: Dataflow
    analysis: Analysis
    items: list[TracedOp | Boundary]


class _Doubt(NamedTuple):
    """A loop or branch that may run more or less often than it is walked.

    The layers that are called in it are scaled by their calls. Its caller's own ops cannot be.
    """

    layers: tuple[int, ...]
    cause: str


class Walk:
    def __init__(
        self,
        library: FunctionLibrary,
        ledger: OpLedger,
        payer_at: Callable[[Stack], Payer | None],
        enter: Callable[[Stack], None],
        batch_size: int | None,
    ) -> None:
        """`payer_at` gives None for ops that are not counted. `enter` hears each scope begin.

        `batch_size` is for a function that fetches its batches itself.
        """
        self._batch_size = batch_size
        self.fetched: list[Operand] = []
        self._library, self._ledger, self._payer_at, self._enter = library, ledger, payer_at, enter
        self._shapes = Shapes()
        self._bodies: dict[tuple[str, Stack, _Used], _Body] = {}
        self._loop_results: dict[Node, frozenset[int]] = {}
        self._doubts: list[_Doubt] = []
        self._walked = 0

    def function(
        self, name: str, context: Stack, arguments: Sequence[Operand], used: _Used = None
    ) -> list[Operand]:
        body = self._body(name, context, used)
        values: dict[Value, Operand] = dict(zip(body.flow.arguments, arguments, strict=True))
        self._walked += len(body.items)
        for item in body.items:
            if isinstance(item, Boundary):
                self._enter(item.stack)
                continue
            inputs = [values[each] for each in item.node.inputs]
            for value, traced, found in zip(
                item.node.outputs, item.shapes, self._op(item, inputs, body.analysis), strict=True
            ):
                values[value] = found.view(traced) if found.shape is None and traced else found
        return [values[each] for each in body.flow.results]

    def _body(self, name: str, context: Stack, used: _Used) -> _Body:
        if (key := (name, context, used)) not in self._bodies:
            flow = self._flow(name, context)
            analysis = Analysis(flow, self._library, used)
            calls = [each for each in reached(flow, analysis) if each.enters]
            ordered = in_dependency_order(flow.nodes, analysis.working, calls)
            items = [TracedOp(each) if isinstance(each, Node) else each for each in ordered]
            self._bodies[key] = _Body(flow, analysis, items)
        return self._bodies[key]

    def _flow(self, name: str, context: Stack) -> Dataflow:
        flow = Dataflow(self._library, name, context, xla=False)
        flow.xla = True  # in any execution, what is computed only for its shape is no work to do
        return flow

    def _op(self, op: TracedOp, inputs: list[Operand], analysis: Analysis) -> list[Operand]:
        node = op.node
        is_read = node not in analysis.static and not analysis.live_values.isdisjoint(node.outputs)
        payer, is_working = self._payer_at(node.stack), is_read or node in analysis.working
        if op.type == "NoOp" or (payer and payer.phase == "optimizer"):
            return op.unknown()
        if op.type in CALLERS:
            if not is_working and op.type.endswith("While"):
                return op.unknown()
            try:
                return self._call(op, inputs, frozenset(analysis.live_outputs(node)), payer)
            except CycleError:  # an imported graph with TensorFlow 1's loops
                if payer:
                    self._ledger.cannot_count(payer, UNREADABLE)
                return op.unknown()
        if op.type == "ScanDataset":  # a `for` over a dataset
            return self._scan(op, inputs)
        if "IteratorGetNext" in op.type:
            batch = list(map(self._fetch, op.attrs["output_types"], op.attrs["output_shapes"]))
            return [op.unknown()[0].holding(*batch)] if op.type.endswith("Optional") else batch
        is_counted = is_working and payer is not None and payer.phase in COUNTED_PHASES
        if (outputs := containers.hand_on(op, inputs)) is not None:
            if payer and is_counted and op.type == "TensorListSetItem":
                self._ledger.enter(payer, op.type, inputs[2:], outputs, op.attrs)
            return outputs
        outputs = self._shapes.outputs_of(op, inputs)
        if op.type in VIEWS or op.type in SHAPE_QUERIES:
            return outputs
        if not is_counted and (node in analysis.static or _is_backward(node.stack)):
            for each in outputs:  # the ledger does not see it made, yet no forward pass keeps it
                each.memory.is_weight = True
        elif payer and is_counted:
            flops = self._ledger.enter(payer, op.type, inputs, outputs, op.attrs)
            for doubt in self._doubts if flops else ():
                if doubt.layers == payer.layers:
                    self._ledger.cannot_count(payer, doubt.cause)
        return outputs

    def _call(
        self, op: TracedOp, inputs: list[Operand], used: frozenset[int], payer: Payer | None
    ) -> list[Operand]:
        names = {role: str(each.name) for role, each in callees(op.node.proto).items()}
        kind, stack = CALLERS[op.type].stateful_type, op.node.stack
        in_model = payer if payer and (payer.in_model or payer.phase == "loss") else None
        if kind == "While":
            return self._loop(op, names, inputs, used, in_model)
        if "f" in names:
            return self.function(names["f"], stack, inputs, used)
        (choice, *arguments), branches = inputs, list(names.values())  # "else" comes before "then"
        if choice.array is not None and choice.shape == ():
            index = int(bool(choice.array) if kind == "If" else choice.array)
            taken = branches[index if 0 <= index < len(branches) else -1]
            return self.function(taken, stack, arguments, used)
        if in_model is None:  # as between a step and none
            taken = max(branches, key=lambda name: sum(1 for _ in self._library.nodes(name)))
            return self.function(taken, stack, arguments, used)
        self._doubts.append(_Doubt(in_model.layers, _UNKNOWN_BRANCH))
        results = [self.function(each, stack, arguments, used) for each in branches]
        self._doubts.pop()
        return list(map(_either, zip(*results, strict=True)))

    def _loop(
        self,
        op: TracedOp,
        names: dict[str, str],
        state: list[Operand],
        used: frozenset[int],
        in_model: Payer | None,
    ) -> list[Operand]:
        """One around the model holds several steps or calls, of which one is counted."""
        stack, used = op.node.stack, self._needed(op.node, names, used)
        while in_model and self._walked < _MOST_OPS:
            (goes_on,) = self.function(names["cond"], stack, state)
            if goes_on.array is None:
                break
            if not goes_on.array.all():
                return state
            state = self.function(names["body"], stack, state, used)
        cause = _UNKNOWN_LOOP if self._walked < _MOST_OPS else _LONG_LOOP
        self._doubts += [_Doubt(in_model.layers, cause)] if in_model else []
        results = self.function(names["body"], stack, state, used)
        del self._doubts[len(self._doubts) - bool(in_model) :]
        return list(map(_after_unknown_trips, state, results))

    def _needed(self, node: Node, names: dict[str, str], used: frozenset[int]) -> frozenset[int]:
        """The runtime prunes what a loop carries for nobody, such as a first layer's gradient."""

        def arguments_for(name: str, results: Collection[int] | None) -> frozenset[int]:
            flow = self._flow(name, node.stack)
            live = Analysis(flow, self._library, results).live_values
            return frozenset(i for i, value in enumerate(flow.arguments) if value in live)

        if node not in self._loop_results:
            needed = used | arguments_for(names["cond"], None)
            while more := arguments_for(names["body"], needed) - needed:
                needed |= more
            self._loop_results[node] = needed
        return self._loop_results[node]

    def _scan(self, op: TracedOp, inputs: list[Operand]) -> list[Operand]:
        for body in callees(op.node.proto).values():
            arguments = self._body(body.name, op.node.stack, None).flow.arguments
            states, captured = len(op.attrs["Tstate"]), inputs[1 + len(op.attrs["Tstate"]) :]
            traced = arguments[states : len(arguments) - len(captured)]
            batch = [self._fetch(each.dtype, each.tensor.shape) for each in traced]
            self.function(body.name, op.node.stack, [*inputs[1 : 1 + states], *batch, *captured])
        return op.unknown()

    def _fetch(self, dtype: int, shape: Any) -> Operand:
        if shape.rank and shape[0] is None:
            shape = tf.TensorShape([self._batch_size, *shape[1:]])
        self.fetched.append(Operand.new(tf.as_dtype(dtype), sizes_of(shape)))
        return self.fetched[-1]


def _is_backward(stack: Stack) -> bool:
    return any(scope.phase == "backward" for scope in stack)


def _either(choices: Sequence[Operand]) -> Operand:
    """A branch gives an empty optional, or a dummy, for what only another has computed."""
    first = max(choices, key=lambda each: (bool(each.items), each.elements))
    if first.items:
        return first
    is_same = len({each.shape for each in choices if each.elements}) <= 1
    return first.view(first.shape if is_same else None)


def _after_unknown_trips(before: Operand, after: Operand) -> Operand:
    if before is after or after.items or after.pushed:
        return after
    return after.view(after.shape if before.shape == after.shape else None)
