"""Copy a jaxpr with a number in each op's name, and describe it for `_frameworks/xla`.

Nothing else differs, so XLA makes the same kernels of the copy as of the original. To keep layers
apart, the copy gets barriers between them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cache
from typing import Any

import jax

from layerclock._frameworks.jax import jaxprs, private_jax
from layerclock._frameworks.jax.contexts import Context
from layerclock._frameworks.jax.dataflow import Dataflow
from layerclock._frameworks.jax.labels import Entered
from layerclock._frameworks.xla.source import Body, OpKind, Source, SourceOp, label
from layerclock._runtime.kernels import Group
from layerclock._runtime.positions import Positions, note_output
from layerclock._runtime.scopes import Kind, Scope, Stack
from layerclock._runtime.session import Replica

_KINDS: dict[str, OpKind] = {
    **dict.fromkeys(jaxprs.PRODUCTS, "product"),
    **dict.fromkeys(("slice", "concatenate", "split", "dynamic_slice"), "cut"),
    **dict.fromkeys(("reshape", "transpose", "squeeze", "broadcast_in_dim", "copy"), "view"),
    "convert_element_type": "view",
}


class Description:
    """Its stacks start at the program. What lies around that is known only when it is called."""

    def __init__(self, jaxpr: Any, row_of: Callable[[Stack], Hashable], apart: bool) -> None:
        """With `apart`, there is a barrier wherever a value goes from one row to another."""
        self._row_of, self._apart = cache(row_of), apart
        self._ops: list[SourceOp] = []
        self._groups: list[tuple[Stack, Scope | None, int]] = []  # with what it enters, and a body
        self._reducing: list[int] = []
        self._bodies: list[tuple[Stack, int | None]] = []
        self._producers: dict[Any, int] = {}  # the op that makes each variable
        self._entered: set[tuple[Context, int]] = set()
        self._hoisted: frozenset[Entered] = frozenset()
        self._has_called = self._has_returned = False  # the model's forward and backward pass
        self._labels = jaxprs.labels_in(jaxpr)
        self._sums = jaxprs.labels_of_sums(jaxpr)
        self._at, self._body = Context(), 0
        self.jaxpr = self._add_body(jaxpr, self._at, self._at, caller=None, under_grad=False)
        self.has_bodies = len(self._bodies) > 1

    def source(
        self,
        around: Stack,
        locate: Callable[[Stack], Positions],
        devices: Mapping[Replica, int],
        is_sharded: bool,
    ) -> Source:
        """`around` is the stack at the call, and `locate` takes one that starts from there."""
        source = Source(False, self._ops, apart=self._apart, devices=devices)
        source.reducing_groups = self._reducing if is_sharded else []
        source.bodies = [Body(locate((*around, *x)), caller) for x, caller in self._bodies]
        source.bodies[0] = Body(locate(()))
        for index, (stack, entered, body) in enumerate(self._groups):
            stack = stack[:-1] if index in self._reducing and not is_sharded else stack
            positions = locate((*around, *stack))
            source.groups.append(Group(positions, entered if index else next(iter(around), None)))
            source.body_of_group.append(body)
            if entered and entered.subject:
                shape = entered.output_shape
                note_output(positions, entered.subject(), shape, entered.returns_input)
        return source

    def dataflow(self) -> Dataflow:
        return Dataflow(self.jaxpr, self._holds_steps)

    def _holds_steps(self, loop: int) -> bool:
        """Whether its body has a step of its own, or a forward pass with its backward pass."""
        outside = self._groups[self._ops[loop].group][0]
        bodies = {index for index, (_, caller) in enumerate(self._bodies) if caller == loop}
        inner = (
            x for stack, _, body in self._groups if body in bodies for x in stack[len(outside) :]
        )
        is_outermost = all(x.kind is not Kind.LAYER and x.phase != "backward" for x in outside)
        return is_outermost and any(
            x.kind in (Kind.STEP, Kind.STEP_BLOCK) or x.phase == "backward" for x in inner
        )

    def _add_body(
        self, jaxpr: Any, context: Context, owner: Context, caller: int | None, under_grad: bool
    ) -> Any:
        """`owner` pays for what its caller does itself."""
        outer, self._body = self._body, len(self._bodies)
        self._bodies.append((owner.stack, caller))
        self._add_group(owner)
        copy = self._add_equations(jaxpr, context, under_grad)
        self._move_to(owner)
        self._add_reducing_group(owner)
        self._body = outer
        return copy

    def _add_equations(self, jaxpr: Any, outer: Context, is_differentiated: bool) -> Any:
        equations, hoisted = private_jax.opened(jaxpr).eqns, self._hoisted
        # JAX moves what a scan does in the same way each time out of the loop.
        loops = (each.params["jaxpr"] for each in equations if each.primitive.name == "scan")
        self._hoisted = hoisted.union(*map(jaxprs.labels_in, loops))
        copies: list[Any] = []
        for equation, names in zip(equations, jaxprs.name_stacks(equations), strict=True):
            under_grad = is_differentiated or "jvp" in map(private_jax.transform_of, names)
            context = self._with_phase(outer.within(names), equation, under_grad)
            callees = jaxprs.callees(equation.primitive, equation.params)
            if equation.primitive.name in jaxprs.CALLS and any(map(_must_be_opened, callees)):
                copies.append(self._add_call(equation, callees[0], context, under_grad))
                continue
            # A loop that stays in one row, as that of an RNN does, is one op.
            stacks = {x for callee in callees for x in context.stacks_in(callee)}
            has_moves = any(self._row_of(x) != self._row_of(context.stack) for x in stacks)
            is_scan = has_moves and equation.primitive.name == "scan"
            owner = context.owner_of_loop(stacks) if is_scan else context
            self._move_to(owner)
            *barriers, copy = self._add_op(equation)
            if has_moves:
                copy = self._add_bodies(copy, callees, context, owner, under_grad)
            copies += *barriers, copy
            if context.label in self._sums:  # its gradient needs no op, yet it is not frozen
                self._add_group(context.mirrored())
                self._add_group(context)
        self._hoisted = hoisted
        return private_jax.with_equations(jaxpr, copies)

    def _add_call(self, equation: Any, callee: Any, context: Context, under_grad: bool) -> Any:
        inner = private_jax.opened(callee)
        self._hand_over(equation.invars, inner.invars)
        copy = self._add_equations(callee, context.in_call(equation), under_grad)
        self._hand_over(inner.outvars, equation.outvars)
        key = jaxprs.CALLS[equation.primitive.name]
        return equation.replace(params=equation.params | {key: copy})

    def _add_bodies(
        self,
        equation: Any,
        callees: Sequence[Any],
        context: Context,
        owner: Context,
        under_grad: bool,
    ) -> Any:
        caller, hoisted, self._hoisted = len(self._ops) - 1, self._hoisted, frozenset()
        copies = tuple(self._add_body(each, context, owner, caller, under_grad) for each in callees)
        self._hoisted = hoisted
        self._add_group(owner)
        key = jaxprs.LOOPS_AND_BRANCHES[equation.primitive.name]
        copy = copies if isinstance(equation.params[key], tuple) else copies[0]
        return equation.replace(params=equation.params | {key: copy})

    def _add_op(self, equation: Any) -> list[Any]:
        """Return its copy, after any barrier."""
        number, variables = len(self._ops), list(filter(_is_variable, equation.invars))
        copy = private_jax.named(equation, label(number))
        shapes = (getattr(each.aval, "shape", ()) for each in equation.outvars)
        self._ops.append(
            SourceOp(
                group=len(self._groups) - 1,
                inputs=tuple(self._producers[x] for x in variables if x in self._producers),
                kind=_KINDS.get(equation.primitive.name, "other"),
                elements=math.prod(next(shapes, ())),
            )
        )
        self._producers.update(dict.fromkeys(equation.outvars, number))
        if not (foreign := self._from_other_rows(variables, number)):
            return [copy]
        barrier = private_jax.barrier(foreign, copy)
        passed = dict(zip(map(id, foreign), barrier.outvars, strict=True))
        return [barrier, copy.replace(invars=[passed.get(id(x), x) for x in copy.invars])]

    def _from_other_rows(self, variables: Sequence[Any], reader: int) -> list[Any]:
        """A product takes its weights through it too, or XLA would merge it with others."""
        if not self._apart:
            return []

        def row(op: int) -> Hashable:
            return self._row_of(self._groups[self._ops[op].group][0])

        arrays = [each for each in dict.fromkeys(variables) if _is_float_array(each)]
        if self._ops[reader].kind == "product":
            return arrays
        return [x for x in arrays if row(self._producers.get(x, reader)) != row(reader)]

    def _hand_over(self, values: Sequence[Any], variables: Sequence[Any]) -> None:
        for value, variable in zip(reversed(values), reversed(variables), strict=False):
            if _is_variable(value) and value in self._producers:
                self._producers[variable] = self._producers[value]
            else:  # it may have had one where the same jaxpr was called before
                self._producers.pop(variable, None)

    def _with_phase(self, context: Context, equation: Any, under_grad: bool) -> Context:
        """All that is differentiated after the model is the loss, and so is its gradient."""
        layers = sum(scope.kind is Kind.LAYER for scope in context.stack)
        if layers:
            self._has_called, self._has_returned = True, context.is_backward
        phases = {scope.phase for scope in context.stack if scope.kind is Kind.PHASE}
        if layers > 1 or phases - {"backward"}:
            return context
        phase = jaxprs.phase_of(equation)
        if under_grad and phase != "loss":
            callees = jaxprs.callees(equation.primitive, equation.params)
            is_after = self._has_called and not self._has_returned
            is_plain = not layers and not any(map(jaxprs.labels_in, callees))
            phase = "loss" if is_after and is_plain else None
        return context.in_phase(phase) if phase else context

    def _move_to(self, context: Context) -> None:
        if context is self._at:
            return
        old, new = list(self._at.lineage()), list(context.lineage())
        shared = sum(a is b for a, b in zip(old, new, strict=False))
        for left in reversed(old[shared:]):
            if left.label and not left.is_backward:
                self._add_idle(left, left.label.idle_within)
            if left.scope and left.scope.kind in (Kind.STEP, Kind.STEP_BLOCK):
                self._add_reducing_group(left)
        self._add_group(new[shared - 1], only_if_new=True)
        for outer, each in zip(new[shared - 1 :], new[shared:], strict=False):
            is_first = (each, self._body) not in self._entered and each.label not in self._hoisted
            if each.label and is_first and not each.is_backward:
                self._add_idle(outer, each.label.idle_before)
            self._add_group(each, each.scope if is_first and each.label else None, only_if_new=True)
            self._entered.add((each, self._body))

    def _add_idle(self, context: Context, labels: Sequence[Entered]) -> None:
        for idle in (each for each in labels if each not in self._labels):
            inner = context.entering(idle)
            if inner is not context and (inner, self._body) not in self._entered:
                self._entered.add((inner, self._body))
                self._add_group(inner, inner.scope)
                self._add_idle(inner, idle.idle_within)
                self._add_group(context)

    def _add_reducing_group(self, context: Context) -> None:
        self._reducing.append(len(self._groups))
        self._add_group(context.in_phase("reduce"))
        self._add_group(context)

    def _add_group(
        self, context: Context, entered: Scope | None = None, only_if_new: bool = False
    ) -> None:
        self._at = context
        if not (only_if_new and self._groups[-1][0] == context.stack):
            self._groups.append((context.stack, entered, self._body))


def _must_be_opened(callee: Any) -> bool:
    """Else it is one op, such as a softmax."""
    if jaxprs.labels_in(callee):
        return True
    inner = jaxprs.equations_in(callee)
    return any(x.primitive.name in jaxprs.PRODUCTS or jaxprs.phase_of(x) for x in inner)


def _is_variable(value: Any) -> bool:
    return isinstance(value, private_jax.Var)


def _is_float_array(variable: Any) -> bool:
    aval = variable.aval
    is_array = type(aval) is jax.core.ShapedArray and aval.size > 1
    return is_array and bool(jax.dtypes.issubdtype(aval.dtype, jax.numpy.inexact))
