"""List the ops of a described jaxpr and all that it calls, with the arrays that each touches."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from layerclock._frameworks.jax import jaxprs, private_jax
from layerclock._frameworks.jax.flops import flops_of
from layerclock._frameworks.xla.source import labelled_op
from layerclock._runtime.weights import bytes_of

# Each result of these is the operand in its place. XLA folds them into the kernel that reads it.
_VIEWS = {
    *("reshape", "squeeze", "transpose", "broadcast_in_dim", "copy", "stop_gradient", "name"),
    *("optimization_barrier", "sharding_constraint", "device_put", "pvary", "reduce_precision"),
}
_SELECTIONS = {"gather", "slice", "dynamic_slice"}


@dataclass(eq=False, slots=True)
class Array:
    """One within a scan stands for those of all iterations."""

    bytes: int
    is_scalar: bool
    is_local: bool  # made within `shard_map`, so its size is that on one device
    made_by: str = ""  # a primitive, or nothing for an input of the program
    cast_from: Array | None = None

    @property
    def original(self) -> Array:
        return self.cast_from or self


Access: TypeAlias = tuple[Array, int]  # with the bytes that one run of the op touches


class Place(NamedTuple):
    op: int = 0  # its number in the description, or that of the op that it is a part of
    repeats: int = 1
    is_local: bool = False
    within: int | None = None  # the innermost loop or branch that runs an unknown number of times


class FlowOp(NamedTuple):
    place: Place
    primitive: str
    reads: list[Access]
    writes: list[Access]
    flops: int | None = 0
    dtype: str = ""


_Arrays: TypeAlias = Sequence[Array | None]  # None for a literal, which takes no memory


class Dataflow:
    def __init__(self, jaxpr: Any, holds_steps: Callable[[int], bool]) -> None:
        """A scan that `holds_steps` is listed once, as the calls that are recorded repeat it."""
        self._holds_steps = holds_steps
        self.ops: list[FlowOp] = []
        self.inputs: list[Array] = []
        self.repeats_within: dict[int, int] = {}  # by the op of a loop or branch
        variables = private_jax.opened(jaxpr).invars
        results = self._run(jaxpr, [self._new_input(each, Place()) for each in variables], Place())
        self.outputs = list(filter(None, results))

    def _run(self, jaxpr: Any, operands: _Arrays, place: Place) -> _Arrays:
        inner = private_jax.opened(jaxpr)
        arrays = dict(zip(reversed(inner.invars), reversed(operands), strict=False))

        def array_of(value: Any) -> Array | None:
            if isinstance(value, private_jax.Var) and value not in arrays:  # a constant
                arrays[value] = self._new_input(value, place)
            return arrays[value] if isinstance(value, private_jax.Var) else None

        for equation in inner.eqns:
            number = labelled_op(private_jax.last_name(equation))
            here = place if number is None else place._replace(op=number)
            results = self._apply(equation, list(map(array_of, equation.invars)), here)
            arrays.update(zip(equation.outvars, results, strict=False))
        return list(map(array_of, inner.outvars))

    def _apply(self, equation: Any, operands: _Arrays, place: Place) -> _Arrays:
        name = equation.primitive.name
        callees = jaxprs.callees(equation.primitive, equation.params)
        if name in _VIEWS or (name == "convert_element_type" and _keeps_dtype(equation)):
            return operands
        if name == "scan":
            return self._scan(equation, operands, place)
        if name in jaxprs.CALLS:
            is_local = place.is_local or name == "shard_map"
            return self._run(callees[0], operands, place._replace(is_local=is_local))
        if not callees:
            return self._add(equation, operands, place)
        self.repeats_within[place.op] = place.repeats
        results = [self._run(x, operands, place._replace(within=place.op)) for x in callees]
        return [next(filter(None, each), None) for each in zip(*results, strict=True)]

    def _scan(self, equation: Any, operands: _Arrays, place: Place) -> _Arrays:
        body, length = equation.params["jaxpr"], equation.params["length"]
        variables = private_jax.opened(body).invars
        first, count = private_jax.carry_of_scan(equation)
        inputs, carry = list(operands), slice(first, first + count)
        if self._holds_steps(place.op):
            self.repeats_within[place.op] = place.repeats
            inputs[carry.stop :] = [self._new_input(x, place) for x in variables[carry.stop :]]
            return self._run(body, inputs, place)
        inner = place._replace(repeats=place.repeats * length)
        self.repeats_within[place.op] = inner.repeats
        inputs[carry] = self._pass_on(operands[carry], variables[carry], inner)
        results = self._run(body, inputs, inner)
        return [*self._pass_on(results[:count], equation.outvars[:count], place), *results[count:]]

    def _pass_on(self, arrays: _Arrays, variables: Sequence[Any], place: Place) -> _Arrays:
        """A carry is one array outside its loop, and many within. That takes no kernel."""
        made = [_new_array(each, place, "scan") for each in variables]
        for old, new in zip(arrays, made, strict=True):
            reads = [(old, 0)] if old else []
            self.ops.append(FlowOp(place._replace(repeats=0), "scan", reads, [(new, 0)]))
        return made

    def _add(self, equation: Any, operands: _Arrays, place: Place) -> _Arrays:
        name = equation.primitive.name
        results = [_new_array(each, place, name) for each in equation.outvars]
        read, written = list(map(_size, equation.invars)), list(map(_size, equation.outvars))
        if name in _SELECTIONS:
            read[0] = written[0]
        elif name == "dynamic_update_slice":
            read[0], written[0] = 0, read[1]
        elif name == "convert_element_type" and operands[0]:
            results[0].cast_from = operands[0].original
        reads = [(x, min(size, x.bytes)) for x, size in zip(operands, read, strict=True) if x]
        last = operands[-1] if operands else None
        flops = flops_of(equation, is_flipped=bool(last and last.made_by == "rev"))
        dtype = equation.invars[0].aval.dtype.name if flops else ""
        writes = list(zip(results, written, strict=True))
        self.ops.append(FlowOp(place, name, reads, writes, flops, dtype))
        return results

    def _new_input(self, variable: Any, place: Place) -> Array:
        self.inputs.append(_new_array(variable, place._replace(repeats=1), ""))
        return self.inputs[-1]


def _new_array(variable: Any, place: Place, primitive: str) -> Array:
    is_scalar = getattr(variable.aval, "size", 1) <= 1
    return Array(_size(variable) * place.repeats, is_scalar, place.is_local, primitive)


def _size(value: Any) -> int:
    """0 for a token."""
    aval = value.aval
    return bytes_of(aval.shape, aval.dtype) if hasattr(aval, "dtype") else 0


def _keeps_dtype(equation: Any) -> bool:
    return bool(equation.invars[0].aval.dtype == equation.outvars[0].aval.dtype)
