"""Find the op of the source that each op of a compiled program stands for.

Most keep their name. When one of XLA's passes replaces an op by several, only the last gets the
name, and that one may be simplified away. So an op with no name is either a part of its reader, or
of an op before that reader of which no trace is left, as is common for a convolution's gradient.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from functools import cached_property

from layerclock._frameworks.xla import hlo
from layerclock._frameworks.xla.graph import CONTROL_FLOW, NO_KERNEL, Graph, Node
from layerclock._frameworks.xla.source import Source

_LAYOUTS = {"copy", "transpose", "reshape", "convert"}
_MOVES = {*_LAYOUTS, "reverse", "pad", "slice", "concatenate"}


class Owners:
    def __init__(self, graph: Graph, source: Source) -> None:
        self._source = source
        # Equal constants, and what is spread out from them, are merged under any one's name.
        working = [node for node in graph.nodes if node.opcode not in NO_KERNEL]
        self._found = {
            node: [node.label]
            for node in working
            if node.label is not None and not (node.is_indexing and _is_constant(node))
        }
        products = [node for node in working if node.is_product]
        # Products that share an operand are merged, between a concatenation and slices. Those get
        # the name of whatever is next to them.
        slices = {node: list(_beside(node, _users, "slice")) for node in products}
        for node in filter(slices.get, products):
            for each in (*slices[node], *_beside(node, _operands, "concatenate")):
                if each.label is not None and source.ops[each.label].kind != "cut":
                    self._found.pop(each, None)
        self._present = {op for ops in self._found.values() for op in ops}
        self._claimed = {node.label for node in products}
        self._found |= {x: ops for x in products if (ops := self._products_in(x, bool(slices[x])))}
        self._present.update(op for node in products for op in self._found.get(node, ()))
        self._found |= {
            node: [op]
            for node in working
            if node not in self._found and not node.is_product
            if (op := self._owner_of_unnamed(node)) is not None
        }

    def of(self, node: Node) -> list[int]:
        """Several for products that XLA has merged, and none if the owner is not sure."""
        return self._found.get(node, [])

    def absorbed_by(self, op: int) -> list[int]:
        """The ops after a product that left no trace, as a bias that a library's kernel adds."""
        found = [op]
        for each in found:
            found += (x for x in self._readers[each] if x not in self._present and x not in found)
        return [each for each in found[1:] if self._source.ops[each].kind == "other"]

    def has_lost(self, ops: Iterable[int]) -> bool:
        """Whether, of some layer's pass, no product at all is left among these ops."""
        products = [op for op in ops if self._source.ops[op].kind == "product"]
        kept = {self._payers_of(op) for op in products if op in self._present}
        return not kept.issuperset(map(self._payers_of, products))

    @cached_property
    def _readers(self) -> list[list[int]]:
        readers: list[list[int]] = [[] for _ in self._source.ops]
        for number, op in enumerate(self._source.ops):
            for each in op.inputs:
                readers[each].append(number)
        return readers

    def _products_in(self, node: Node, is_sliced: bool) -> list[int]:
        ops, own = self._source.ops, [] if node.label is None else [node.label]
        is_named = bool(own) and ops[own[0]].kind == "product"
        if is_named and not is_sliced:
            return own
        after = _nearest(node, _users, lambda x: self._is_owned(x) and x.label != node.label)
        readers = {op for each in after for op in self._found[each]}
        lost = sorted(
            op
            for op in self._with_lost_inputs(own if own and not is_named else readers)
            if ops[op].kind == "product" and op not in self._claimed
        )
        if not is_sliced and len(lost) > 1:
            before = self._ops_beside(node, _operands)
            lost = [op for op in lost if self._reads(op, before)] or lost
            size = hlo.elements(node.instruction.shape)
            lost = [op for op in lost if ops[op].elements == size] or lost
            lost = [] if self._sure(lost) is None else lost[:1]
        return own + lost if is_named else lost or own

    def _owner_of_unnamed(self, node: Node) -> int | None:
        after = list(_nearest(node, _users, self._is_owned))
        readers = {op for each in after for op in self._found[each]}
        before = self._ops_beside(node, _operands)
        if node.opcode in _MOVES:
            # A product or a loop needs its operands laid out in its own way, or to itself.
            if needy := [x for x in after if x.is_product or x.opcode in CONTROL_FLOW]:
                return min(op for each in needy for op in self._found[each])
            if not before:  # a weight or an input
                return min(readers, default=None)
        lost = {
            op
            for op in self._with_lost_inputs(readers) - readers
            if self._source.ops[op].kind != "view" or node.opcode in _MOVES
            if before and self._reads(op, before)
        }
        if node.opcode in _MOVES and not lost:
            return self._sure(before)
        return self._sure(lost or readers)

    def _is_owned(self, node: Node) -> bool:
        return node in self._found

    def _ops_beside(self, node: Node, step: Callable[[Node], list[Node]]) -> set[int]:
        return {op for each in _nearest(node, step, self._is_owned) for op in self._found[each]}

    def _with_lost_inputs(self, ops: Iterable[int]) -> set[int]:
        """These ops, and those before them of which the program has no trace."""
        found = set(ops)
        unvisited = list(found)
        while unvisited:
            for each in self._source.ops[unvisited.pop()].inputs:
                if each not in self._present and each not in found:
                    found.add(each)
                    unvisited.append(each)
        return found

    def _reads(self, op: int, others: Collection[int]) -> bool:
        ops = self._source.ops
        return any(x in others for each in self._with_lost_inputs([op]) for x in ops[each].inputs)

    def _sure(self, ops: Collection[int]) -> int | None:
        """One of these ops, if the same layer and pass would pay for them all."""
        return min(ops) if len(set(map(self._payers_of, ops))) == 1 else None

    def _payers_of(self, op: int) -> Hashable:
        return self._source.groups[self._source.ops[op].group].payers


def _users(node: Node) -> list[Node]:
    return node.users


def _operands(node: Node) -> list[Node]:
    return node.operands


def _beside(node: Node, step: Callable[[Node], list[Node]], opcode: str) -> Iterator[Node]:
    """The ops of this kind that are next to `node`, but for changes of layout."""
    nearest = _nearest(node, step, lambda x: x.opcode not in NO_KERNEL and x.opcode not in _LAYOUTS)
    return (each for each in nearest if each.opcode == opcode)


def _is_constant(node: Node) -> bool:
    return all(x.opcode == "constant" or (x.is_indexing and _is_constant(x)) for x in node.operands)


def _nearest(
    node: Node, step: Callable[[Node], list[Node]], is_wanted: Callable[[Node], bool]
) -> Iterator[Node]:
    """The first wanted node on each way that leads from `node`."""
    seen, unvisited = {node}, [node]
    while unvisited:
        for each in step(unvisited.pop()):
            if each not in seen:
                seen.add(each)
                if is_wanted(each):
                    yield each
                else:
                    unvisited.append(each)
