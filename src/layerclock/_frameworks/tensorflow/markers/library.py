"""A traced function and all that it may call, with their labels."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any, NamedTuple

from layerclock._frameworks.tensorflow import private_tf
from layerclock._frameworks.tensorflow.hooks.trackers import Labels
from layerclock._runtime.scopes import Scope, Stack


class Caller(NamedTuple):
    """How an op hands its inputs to functions."""

    stateful_type: str
    first_argument: int  # the inputs before it choose a branch
    input_types: str
    output_types: str


_CALL = Caller("StatefulPartitionedCall", 0, "Tin", "Tout")
_IF = Caller("If", 1, "Tin", "Tout")
_CASE = Caller("Case", 1, "Tin", "Tout")
_WHILE = Caller("While", 0, "T", "T")

CALLERS = {
    "PartitionedCall": _CALL,
    "StatefulPartitionedCall": _CALL,
    "StatelessIf": _IF,
    "If": _IF,
    "StatelessCase": _CASE,
    "Case": _CASE,
    "StatelessWhile": _WHILE,
    "While": _WHILE,
}


def is_dataset_loop(node: Any) -> bool:
    """AutoGraph turns `for batch in dataset` into a scan, and at once runs that to its end."""
    return bool(node.op == "ScanDataset") and not flag(node, "use_default_device", default=True)


def callees(node: Any) -> dict[str, Any]:
    """The references by which a call, branch or loop names its functions. They can be edited."""
    references = {}
    if node.op in CALLERS or is_dataset_loop(node):
        for name in sorted(node.attr):
            value = node.attr[name]
            if value.WhichOneof("value") == "func":
                references[name] = value.func
            elif name == "branches":
                references |= {f"branch {i}": each for i, each in enumerate(value.list.func)}
    return references


def flag(proto: Any, name: str, default: bool = False) -> bool:
    return bool(proto.attr[name].b) if name in proto.attr else default


class FunctionLibrary:
    def __init__(self, function: Any) -> None:
        self._top: str = function.name.decode()
        self._graphs = {
            each.name.decode(): private_tf.traced_graph(each)
            for each in private_tf.with_callees(function)
        }
        self.definition = cache(private_tf.function_def)
        self.constant_arguments: dict[str, set[int]] = {}  # a cache, for `analysis`

    def graph(self, name: str) -> Any:
        return self._graphs.get(name)

    def labels(self, name: str) -> Labels | None:
        graph = self.graph(name)
        return None if graph is None else Labels.by_graph.get(graph)

    def scopes(self) -> set[Scope]:
        """All that its ops are labelled with."""
        return {scope for name in self._graphs for at in self._own_stacks(name) for scope in at}

    def stacks(self, name: str) -> Iterator[Stack]:
        """The stacks of scopes in a function and its callees. Each omits that of its caller."""
        for each in self._reachable(name):
            yield from self._own_stacks(each)

    def nodes(self, name: str) -> Iterator[Any]:
        for each in self._reachable(name):
            yield from self.definition(each).node_def

    def is_compiled(self, call: Any) -> bool:
        """Whether a plain call hands its function to XLA."""
        callee = self.definition(callees(call)["f"].name)
        return flag(callee, "_XlaMustCompile") or flag(call, "_XlaMustCompile")

    def holds_compiled(self) -> bool:
        names = self._reachable(self._top)
        return any(flag(self.definition(name), "_XlaMustCompile") for name in names)

    def has_seeded_ops(self) -> bool:
        """Whether some op keeps a seeded random stream inside its kernel."""
        return any(
            "seed2" in node.attr and (node.attr["seed"].i or node.attr["seed2"].i)
            for node in self.nodes(self._top)
        )

    def _own_stacks(self, name: str) -> Iterable[Stack]:
        """In the order of the trace, since a shared layer is listed under its first caller."""
        labels = self.labels(name)
        return {group.stack: None for group in labels.groups if group.stack} if labels else ()

    def _reachable(self, name: str) -> Iterator[str]:
        found = [name]
        for each in found:
            yield each
            for node in self.definition(each).node_def:
                found += sorted({ref.name for ref in callees(node).values()}.difference(found))
