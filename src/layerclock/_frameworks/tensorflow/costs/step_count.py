"""The count of one step that is under way, which may mix eager ops and traced functions."""

from __future__ import annotations

import time
import weakref
from collections import Counter
from collections.abc import Hashable, Sequence
from copy import deepcopy
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from layerclock._analysis.ledger import Tensor
from layerclock._frameworks.tensorflow import anatomy, private_tf
from layerclock._frameworks.tensorflow.costs.entries import COUNTED_PHASES, OpLedger
from layerclock._frameworks.tensorflow.costs.formulas import FILLS, SHAPE_QUERIES, VIEWS, Attrs
from layerclock._frameworks.tensorflow.costs.graphs import Walk
from layerclock._frameworks.tensorflow.costs.operands import TINY, Operand
from layerclock._frameworks.tensorflow.markers.library import FunctionLibrary
from layerclock._frameworks.tensorflow.markers.replicas import replica_scope
from layerclock._frameworks.tensorflow.op.op_library import MARKER
from layerclock._frameworks.tensorflow.session import TensorFlowSession, locate
from layerclock._model.records import EXECUTIONS, Execution, Mode, Payer, Shape
from layerclock._runtime.positions import Position
from layerclock._runtime.scopes import Kind, Scope, Stack

_NO_WORK = {*SHAPE_QUERIES, "VarHandleOp", "VarIsInitializedOp", "DestroyResourceOp"}


class _Entry(NamedTuple):
    payer: Payer
    op: str
    inputs: Sequence[Operand]
    outputs: Sequence[Operand]
    attrs: Attrs


class StepCount:
    """It holds no tensor, so a step needs no more memory for being counted."""

    def __init__(
        self, session: TensorFlowSession, kind: Hashable, mode: Mode | None, shape: Shape | None
    ) -> None:
        self.session, self.mode = session, mode
        self.kind, self.shape, self.batch_shape = kind, shape, shape
        self.seconds = 0.0  # that counting has taken
        self._trained = session.trained()
        self._ledger, self._replica = OpLedger(), session.replicas[0]
        self._execution: Execution = "eager"
        self._operands: dict[int, Operand] = {}  # by the id of an eager tensor
        self._made: list[tuple[weakref.ref[Any], Tensor, int | None]] = []  # with the maker's row
        # In the user's own loop, a step is some calls with the gradients that they get later.
        self.owners: set[int] = set()  # the serial of each call, run or block that is counted
        self.parts: list[Hashable] = []  # what has been called
        self.has_backward = self.missed_backward = False
        self.is_void = False  # it would show figures that are not those of a step
        self.lacks_batch = False
        self._recurrent: Scope | None = None  # the call of an RNN that is under way,
        self._deferred: list[_Entry] = []  # and its ops

    def payer_of(self, position: Position | None, stack: Stack) -> Payer | None:
        """None for work that is not counted: that of another step, or of another replica."""
        if position is None or (owner := position.owner) is None:
            return None
        if (scope := replica_scope(stack)) and scope.replica:
            return None
        payer = position.attribution.payer
        is_loose = owner.kind is Kind.REGION or owner.recomputed  # it joins the nearest call
        if owner.serial not in self.owners and not is_loose:
            self.missed_backward |= payer.backward
            return None
        self.has_backward |= payer.backward
        return payer

    def enter(self, position: Position | None, stack: Stack) -> None:
        """The innermost scope of `stack` begins."""
        payer, scope = self.payer_of(position, stack), stack[-1]
        if position and payer and scope is position.innermost and scope is not position.step:
            row = position.attribution.row
            if row and row.timed and not payer.backward:
                self._ledger.call(row.number)
            if scope.kind is Kind.LAYER and position.attribution.sealed and not scope.traced:
                self._recurrent = scope

    def leave(self, scope: Scope, outputs: Any) -> None:
        if scope is self._recurrent:
            tensors = tf.nest.flatten(outputs, expand_composites=True)
            self._enter_deferred({self._operand(each, None).memory for each in tensors})

    def start_within(self, position: Position) -> None:
        """The regions around the first call have been entered already."""
        for row in position.attribution.payer.layers:
            if not (position.attribution.row and row == position.attribution.row.number):
                self._ledger.call(row)

    def eager_op(
        self, payer: Payer | None, op: str, inputs: Sequence[Any], outputs: Any, attrs: Attrs
    ) -> None:
        # The initializers of a layer that is being built are no part of its work.
        self.is_void |= op == "VarHandleOp" and payer is not None and payer.in_model
        if op in _NO_WORK or (payer is None and op not in VIEWS and op != "ReadVariableOp"):
            return
        operands = [self._operand(each, payer) for each in inputs]
        if op == "ReadVariableOp":
            self.bind(outputs, operands[0].items)
        elif op in ("IdentityN", MARKER):
            self.bind(outputs, operands)
        elif op in VIEWS:
            self.bind(outputs, operands[:1])
        elif payer and payer.phase in COUNTED_PHASES:
            results = [Operand.new(each.dtype, private_tf.shape_of(each)) for each in outputs]
            self.bind(outputs, results)
            if self._recurrent:
                self._deferred.append(_Entry(payer, op, operands, results, attrs))
            else:
                self._ledger.enter(payer, op, operands, results, attrs)
            row = payer.layers[-1] if payer.layers else None
            for tensor, result in () if payer.backward else zip(outputs, results, strict=True):
                self._made.append((weakref.ref(tensor), result.memory, row))

    def function(
        self, function: Any, tensors: Sequence[Any], context: Stack, adopts: bool
    ) -> list[Operand]:
        """Return its results. If it `adopts` them, the calls in the function are this step's."""
        library = FunctionLibrary(function)

        @cache
        def position_at(stack: Stack) -> Position | None:
            position = locate(stack).get(self._replica)
            if position and position.owner and adopts:
                self.owners.add(position.owner.serial)
            return position

        @cache
        def payer_at(stack: Stack) -> Payer | None:
            return self.payer_of(position_at(stack), stack)

        def enter(stack: Stack) -> None:
            self.enter(position := position_at(stack), stack)
            if position and stack[-1] is position.innermost and stack[-1].input_shape:
                self.batch_shape = self.batch_shape or stack[-1].input_shape

        if any(scope.kind is Kind.LAYER for scope in library.scopes()):
            execution: Execution = "xla" if library.holds_compiled() else "graph"
            self._execution = max(self._execution, execution, key=EXECUTIONS.index)
        payer = payer_at(context)
        arguments = [_with_contents(self._operand(each, payer), each) for each in tensors]
        self._enter_deferred(None)
        batch_size = self.session.counting.batch_sizes.get(self.mode)
        walk = Walk(library, self._ledger, payer_at, enter, batch_size)
        results = walk.function(function.name.decode(), context, arguments)
        if any(each.shape is None and each.dtype != tf.variant for each in walk.fetched):
            self.is_void = self.lacks_batch = True
        if self.batch_shape and None in self.batch_shape:
            fits = tf.TensorShape(self.batch_shape).is_compatible_with
            shapes = (each.shape for each in (*walk.fetched, *arguments) if each.shape)
            self.batch_shape = next(filter(fits, shapes), self.batch_shape)
        return results

    def bind(self, tensors: Sequence[Any], operands: Sequence[Operand]) -> None:
        for tensor, operand in zip(tensors, operands, strict=False):
            if tensor.dtype != tf.variant and tensor.dtype != tf.resource:
                operand = operand.view(private_tf.shape_of(tensor), tensor.dtype)
            self._operands[private_tf.tensor_id(tensor)] = operand

    def held(self) -> Counter[int | None]:
        """By row, the bytes that the forward pass has kept so far."""
        held: Counter[int | None] = Counter()
        for reference, memory, row in self._made:
            held[row] += memory.bytes * (reference() is not None)
        if held:
            return held
        self._ledger.keep_what_backward_reads()  # a traced step has been walked before it ran
        return self._ledger.saved()

    def publish(self, is_final: bool) -> None:
        """Unless it `is_final`, more of the step may still come."""
        start = time.monotonic()
        ledger = self._ledger if is_final else deepcopy(self._ledger)
        ledger.keep_what_backward_reads()
        count = ledger.close(self._execution, self.mode, self.batch_shape)
        if self.is_void:
            self.session.counting.void[self.kind] += is_final
            return
        seconds = self.seconds + time.monotonic() - start
        self.session.counts.add(self.kind, self.shape, count, seconds)
        self.session.counting.trained = self._trained
        if count.has_backward:
            self.session.counting.sparse_gradients = self._sparse_gradients()

    def _enter_deferred(self, results: set[Tensor] | None) -> None:
        """Only the ops that `results` depend on, if those are known.

        Keras runs an RNN's cell once more than it has time steps, only to learn the output's shape.
        """
        needed = []
        for entry in reversed(self._deferred):
            outputs = [each.memory for each in entry.outputs]
            if results is None or not outputs or not results.isdisjoint(outputs):
                needed.append(entry)
                if results is not None and entry.op not in FILLS:
                    results.update(each.memory for each in entry.inputs)
        for entry in reversed(needed):
            self._ledger.enter(*entry)
        self._recurrent, self._deferred = None, []

    def _sparse_gradients(self) -> dict[Hashable, int]:
        found: dict[Hashable, int] = {}
        for weight in anatomy.weights_of(self.session.model()):
            handle = next(private_tf.handles_of([weight]))
            known = None if handle is None else self._operands.get(private_tf.tensor_id(handle))
            for value in known.items if known else ():
                if size := self._ledger.sparse_gradient(value.memory):
                    found[id(weight)] = size
        return found

    def _operand(self, value: Any, payer: Payer | None) -> Operand:
        """An op may also be given a variable, an array or a number."""
        if isinstance(value, tf.Variable):
            handle = next(private_tf.handles_of([value]))
            return self._operand(handle, payer).items[0]
        if not isinstance(value, private_tf.EagerTensor):
            return Operand.new(tf.float32, getattr(value, "shape", ()), is_weight=True)
        if (key := private_tf.tensor_id(value)) not in self._operands:
            # What a backward pass is the first to see, no forward pass has kept.
            is_constant = bool(payer and payer.backward)
            operand = Operand.new(value.dtype, private_tf.shape_of(value), is_weight=is_constant)
            if value.dtype == tf.resource and (held := private_tf.held_in(value)):
                operand = operand.holding(Operand.new(*held, is_weight=True))
            self._operands[key] = operand
        return self._operands[key]


def _with_contents(operand: Operand, tensor: Any) -> Operand:
    """A size, a flag or a trip count that a function is given. An array may be the batch."""
    is_small = operand.shape is not None and len(operand.shape) <= 1 and operand.elements <= TINY
    if is_small and (operand.dtype in (tf.int32, tf.int64, tf.bool)):
        return operand.view(operand.shape, array=np.array(tensor))
    return operand
