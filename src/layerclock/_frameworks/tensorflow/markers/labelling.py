"""Copy a function for XLA with a label in each op's name, and describe it for `_frameworks/xla`.

Nothing else differs, so XLA makes the same kernels of the copy as of the original.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping
from functools import cache
from typing import Any

from layerclock._frameworks.tensorflow import private_tf
from layerclock._frameworks.tensorflow.markers.analysis import Analysis, origin
from layerclock._frameworks.tensorflow.markers.dataflow import Boundary, Dataflow, Node
from layerclock._frameworks.tensorflow.markers.library import CALLERS, FunctionLibrary, callees
from layerclock._frameworks.tensorflow.markers.names import name_of_copy, prefix_of_inlined
from layerclock._frameworks.tensorflow.markers.schedule import has_moves, in_source_order
from layerclock._frameworks.tensorflow.session import locate
from layerclock._frameworks.xla.source import Body, OpKind, Source, SourceOp, label
from layerclock._runtime.kernels import Group
from layerclock._runtime.positions import note_output
from layerclock._runtime.scopes import Stack

_PRODUCT = re.compile(r"MatMul|Einsum|Conv(\d|$)|Conv2d|XlaConv|XlaDot")
_CUTS = {"ConcatV2", "Pack", "Slice", "Split", "SplitV", "StridedSlice", "Unpack"}
_VIEWS = {"Cast", "EnsureShape", "ExpandDims", "Reshape", "Squeeze", "Transpose", "BroadcastTo"}


def labelled_copy(
    library: FunctionLibrary,
    name: str,
    context: Stack,
    used: Collection[int] | None,
    has_thread_id: bool,
) -> tuple[list[Any], Source]:
    """The definitions, callees first. `used` are the positions of the results that are read."""
    labeller = _Labeller(library, Source(has_thread_id))
    labeller.add_body(name, context, used, caller=None)
    labeller.source.drop_bystanders()
    return labeller.definitions, labeller.source


class _Labeller:
    def __init__(self, library: FunctionLibrary, source: Source) -> None:
        self._library, self.source = library, source
        self._locate = cache(locate)
        self.definitions: list[Any] = []

    def add_body(
        self, name: str, context: Stack, used: Collection[int] | None, caller: int | None
    ) -> str:
        """Return the name of the copy."""
        source, flow = self.source, Dataflow(self._library, name, context, xla=True)
        analysis = Analysis(flow, self._library, used)
        body = len(source.bodies)
        source.bodies.append(Body(self._locate(context), caller))
        numbers: dict[Node, int] = {}
        copies: dict[tuple[str, str], str] = {}  # of the functions that loops and branches call
        stack = None
        for item in in_source_order(flow, analysis):
            if isinstance(item, Boundary) or item.stack != stack:
                self._add_group(
                    stack := item.stack, body, isinstance(item, Boundary) and item.enters
                )
            if isinstance(item, Boundary):
                continue
            inputs = (origin(value).node for value in analysis.reads(item))
            number = numbers[item] = len(source.ops)
            source.ops.append(
                SourceOp(
                    group=len(source.groups) - 1,
                    inputs=tuple(numbers[each] for each in inputs if each in numbers),
                    kind=_kind_of(item.op),
                    elements=item.outputs[0].size if item.outputs else 0,
                )
            )
            for role, callee in callees(item.proto).items():
                if role != "cond" and has_moves(self._library, callee.name, item.stack):
                    is_loop = CALLERS[item.op].stateful_type == "While"
                    results = None if is_loop else analysis.live_outputs(item)
                    copy = self.add_body(callee.name, item.stack, results, number)
                    copies[item.proto.name, role], stack = copy, None
        self._add_group(context, body, enters=False)
        by_name = {node.proto.name: number for node, number in numbers.items()}
        return self._copy(name, "", by_name.get, copies)

    def _add_group(self, stack: Stack, body: int, enters: bool) -> None:
        positions, scope = self._locate(stack), stack[-1] if enters else None
        self.source.groups.append(Group(positions, scope))
        self.source.body_of_group.append(body)
        if scope and scope.subject:
            note_output(positions, scope.subject(), scope.output_shape, scope.returns_input)

    def _copy(
        self,
        name: str,
        prefix: str,
        number_of: Callable[[str], int | None],
        copies: Mapping[tuple[str, str], str],
    ) -> str:
        """`prefix` is what `Dataflow` has put before the names of this call's ops."""
        definition = private_tf.FunctionDef()
        definition.CopyFrom(self._library.definition(name))
        new_names = {}
        for node in definition.node_def:
            path = prefix + node.name
            if (number := number_of(path)) is not None and node.op != "Const":
                new_names[node.name] = node.name + label(number)
            for role, callee in callees(node).items():
                if (path, role) in copies:
                    callee.name = copies[path, role]
                elif node.op.endswith("PartitionedCall"):
                    inlined = prefix_of_inlined(path, callee.name)
                    callee.name = self._copy(callee.name, inlined, number_of, copies)
                elif number is not None:  # XLA may unroll it, and all of it is its caller's
                    callee.name = self._copy(callee.name, "", lambda _, same=number: same, {})  # type: ignore[misc]
        _rename(definition, new_names)
        definition.signature.name = name_of_copy(name)
        self.definitions.append(definition)
        return str(definition.signature.name)


def _kind_of(op: str) -> OpKind:
    if _PRODUCT.search(op):
        return "product"
    return "view" if op in _VIEWS else "cut" if op in _CUTS else "other"


def _rename(definition: Any, new_names: Mapping[str, str]) -> None:
    def renamed(reference: str) -> str:
        name, colon, output = reference.removeprefix("^").partition(":")
        return "^" * reference.startswith("^") + new_names.get(name, name) + colon + output

    for node in definition.node_def:
        node.name = renamed(node.name)
        node.input[:] = map(renamed, list(node.input))
        if "_class" in node.attr:
            groups = node.attr["_class"].list.s
            groups[:] = [
                b"loc:@" + renamed(x.decode().removeprefix("loc:@")).encode() for x in groups
            ]
    for results in (definition.ret, definition.control_ret):
        results.update({key: renamed(reference) for key, reference in results.items()})
