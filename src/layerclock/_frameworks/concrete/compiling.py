"""Put markers in a circuit as it is compiled, and note whose work follows each."""

from __future__ import annotations

import re
import threading
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from layerclock._errors import LayerclockError, unsupported_versions
from layerclock._frameworks.concrete import private_concrete
from layerclock._frameworks.concrete.scopes import Call, Chain, Scopes
from layerclock._frameworks.patching import Function
from layerclock._locks import new_lock

_TAG = re.compile(r"layerclock(\d+)")
_UNTIMED = "To compile it untimed, call layerclock.remove(model) first."

_compiling = new_lock()


@dataclass
class Plan:
    """What a circuit's markers mean. Marker 0 stands for the time outside all modules."""

    calls: list[Call] = field(default_factory=list)
    owners: list[Chain] = field(default_factory=lambda: [()])  # by marker
    bootstraps: Counter[int] = field(default_factory=Counter)  # by marker
    fused: list[tuple[Chain, Chain]] = field(default_factory=list)  # a module, and who pays for it
    total_bootstraps: int = 0
    parameter_sets: int = 1


class _Op(NamedTuple):
    chain: Chain
    is_elementwise: bool


def check_settings(configuration: Any, device: str) -> None:
    for option in ("dataflow_parallelize", "auto_parallelize"):
        if getattr(configuration, option, False):
            raise LayerclockError(
                f"With {option}=True, layers run out of order and beside each other, so they "
                "cannot be timed. Set it to False: loop_parallelize still uses all cores. "
                + _UNTIMED
            )
    if device != "cpu":
        raise LayerclockError(f"layerclock times FHE on the CPU, not on {device!r}. {_UNTIMED}")


def compile_with_markers(compile_model: Function) -> tuple[Any, Plan]:
    """Return what `compile_model` does, and its plan. Concrete is patched only in this call."""
    with _compiling, ExitStack() as undo:
        try:
            marker = _Marker(undo)
        except (AttributeError, KeyError) as error:
            raise unsupported_versions("Concrete ML", error) from error
        quantized_module = compile_model()
    plan, circuit = marker.plan, quantized_module.fhe_circuit
    for tag, count in circuit.programmable_bootstrap_count_per_tag.items():
        if found := _TAG.fullmatch(tag):
            plan.bootstraps[int(found[1])] = count
    plan.total_bootstraps = circuit.programmable_bootstrap_count
    plan.parameter_sets = len(circuit.programmable_bootstrap_count_per_parameter)
    return quantized_module, plan


class _Marker:
    def __init__(self, undo: ExitStack) -> None:
        self._scopes = Scopes(undo)
        self.plan = Plan(self._scopes.calls)
        self._ops: list[_Op] = []
        self._numbers: dict[int, int] = {}  # by the id of an op
        self._thread, self._last = threading.get_ident(), 0
        private_concrete.hook_quantized_ops(undo, self._compile, self._trace_op)
        private_concrete.hook_conversion(undo, self._before_node)

    def _compile(self, original: Function, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        chains = self._scopes.chains()
        for op, names in private_concrete.ops_of(module):
            self._numbers[id(op)] = len(self._ops)
            chain = next((chains[name] for name in names if name in chains), ())
            self._ops.append(_Op(chain, op.can_fuse()))
        return original(module, *args, **kwargs)

    def _trace_op(self, original: Function, op: Any, /, *inputs: Any) -> Any:
        if id(op) not in self._numbers:  # as in calibration
            return original(op, *inputs)
        with private_concrete.tag(f"layerclock{self._numbers[id(op)]}"):
            return original(op, *inputs)

    def _before_node(self, node: Any) -> None:
        if threading.get_ident() != self._thread:
            return
        owner = () if node is None else self._owner_of(node)
        if owner not in self.plan.owners:
            self.plan.owners.append(owner)
        marker = self.plan.owners.index(owner)
        if node is not None:  # so that Concrete counts its bootstraps for that owner
            node.tag = _TAG.sub(f"layerclock{marker}", node.tag, count=1)
        if marker != self._last:
            private_concrete.emit_message(f"layerclock marker {marker}\n")
            self._last = marker

    def _owner_of(self, node: Any) -> Chain:
        """A lookup bears the tag of the op that reads it, and holds the ends of both neighbours.

        It is paid for by the last elementwise module in it, such as an activation. With none, it
        only rescales for its reader, who pays.
        """
        inside = (op for op in self._tagged(private_concrete.tags_in(node)) if op.is_elementwise)
        chains = list(dict.fromkeys(op.chain for op in inside))
        if not chains:
            return next((op.chain for op in self._tagged([node.tag])), ())
        innermost = [c for c in chains if not any(o != c and o[: len(c)] == c for o in chains)]
        self.plan.fused += [(chain, innermost[-1]) for chain in chains if chain != innermost[-1]]
        return innermost[-1]

    def _tagged(self, tags: list[str]) -> list[_Op]:
        numbers = {int(found[1]) for tag in tags if (found := _TAG.match(tag))}
        return [self._ops[number] for number in sorted(numbers)]
