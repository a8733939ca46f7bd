"""Mark a scheduled program, and the loops and branches in which layers are called."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from layerclock._frameworks.xla import custom_calls, hlo, regrouping
from layerclock._frameworks.xla.graph import CONTROL_FLOW, Graph, Node
from layerclock._frameworks.xla.owners import Owners
from layerclock._frameworks.xla.source import Source
from layerclock._runtime import kernels
from layerclock._runtime.kernels import Kernel, Op

_LARGE = 2**16  # bytes
_EARLY_START = "under XLA, filling its scratch tensors may be charged to earlier rows"
_FUSED_LOOP = "runs in a loop or branch that XLA has made one kernel, and counts as one call"


@dataclass
class Findings:
    hides_layers: bool = False  # a kernel has several layers' products, or a loop that calls some
    mixes_steps: bool = False
    has_inner_markers: bool = False  # in a loop or branch on the CPU, which cannot tell runs apart
    caveats: dict[int, str] = field(default_factory=dict)  # by group, for its row


def mark(serialised: bytes, source: Source, number: int) -> tuple[bytes, Findings]:
    """`number` tells this program from others that may run at the same time."""
    module = hlo.Module.FromString(serialised)
    marker = _Marker(module, source, number)
    marker.mark(module.entry_computation_id, body=0)
    return module.SerializeToString(), marker.findings


class _Marker:
    def __init__(self, module: Any, source: Source, number: int) -> None:
        self._module, self._source, self._number = module, source, number
        self._computations = {each.id: each for each in module.computations}
        self._schedules = {x.key: x.value.instruction_ids for x in module.schedule.sequences}
        self._marked: set[int] = set()
        self._on_cpu = not custom_calls.runs_on_a_stream(module)
        self.findings = Findings()

    def mark(self, computation: int, body: int) -> None:
        self._marked.add(computation)
        self.findings.has_inner_markers |= self._on_cpu and body > 0
        source, graph = self._source, Graph(self._computations, computation)
        owners = Owners(graph, source)
        schedule = self._schedules[computation]
        inner = {each: dict(self._bodies_called(graph, ops)) for each, ops in graph.kernels.items()}
        apart = {each for called in inner.values() for each in called.values()}
        bodies = self._bodies_run_by(graph, body, apart)
        groups = [group for group, within in enumerate(source.body_of_group) if within in bodies]
        indices = {group: index for index, group in enumerate(groups)}
        if (caller := source.bodies[body].caller) is not None:
            # What a loop does itself, as to stack the results of a scan, has the loop's own name.
            calling = source.ops[caller].group
            if source.groups[calling].payers == source.groups[groups[0]].payers:
                indices[calling] = 0

        ops = self._ops_of(graph, owners, indices)
        own_groups, proto = [source.groups[x] for x in groups], self._computations[computation]
        if self._on_cpu:
            schedule[:] = regrouping.in_source_order(proto, schedule, ops, own_groups)
        order = [each for each in schedule if each in graph.kernels]
        plan = kernels.plan(
            own_groups,
            [Kernel(ops[each], has_markers=bool(inner[each])) for each in order],
            source.bodies[body].outside,
            source.apart,
        )
        own = (n for n, op in enumerate(source.ops) if source.body_of_group[op.group] in bodies)
        self.findings.hides_layers |= plan.hides_products or owners.has_lost(own)
        unmarked = (graph.kernels[each] for each in order if not inner[each])
        self.findings.hides_layers |= any(self._calls_layers(graph, x, bodies) for x in unmarked)
        self.findings.mixes_steps |= plan.mixes_steps
        self._note_early_starters(graph, owners)
        for called in inner.values():
            for callee, inner_body in called.items():
                if callee not in self._marked:
                    self.mark(callee, inner_body)
        attributes = {
            each: custom_calls.attributes(stamps, source.devices, is_last=each is None and not body)
            for each, stamps in zip([*order, None], plan.markers, strict=True)
        }
        custom_calls.insert(
            self._module,
            proto,
            schedule,
            attributes,
            custom_calls.ThreadId(self._number, is_parameter=source.has_thread_id and not body),
        )

    def _bodies_called(self, graph: Graph, ops: Sequence[Node]) -> Iterator[tuple[int, int]]:
        """If this kernel is a loop or branch, its computations that are a body of the source."""
        if len(ops) != 1 or ops[0].opcode not in CONTROL_FLOW or ops[0].label is None:
            return
        source, callees = self._source, ops[0].instruction.called_computation_ids
        for callee in callees[:1] if ops[0].opcode == "while" else callees:
            around = (each for op in graph.labels_in(callee) for each in source.bodies_around(op))
            body = next((x for x in around if source.bodies[x].caller == ops[0].label), None)
            if body is not None:
                yield callee, body

    def _calls_layers(self, graph: Graph, ops: Sequence[Node], bodies: set[int]) -> bool:
        """Whether a loop or branch, which may have lost its name, runs a body besides `bodies`."""
        loops = (node.instruction for node in ops if node.opcode in CONTROL_FLOW)
        callees = (callee for each in loops for callee in each.called_computation_ids)
        labels = (op for callee in callees for op in graph.labels_in(callee))
        return any(next(self._source.bodies_around(op)) not in bodies for op in labels)

    def _bodies_run_by(self, graph: Graph, body: int, apart: set[int]) -> set[int]:
        """`body`, and those within it that XLA has unrolled, inlined or made into one kernel."""
        source, bodies = self._source, {body}
        for op in {node.label for ops in graph.kernels.values() for node in ops}:
            around = list(source.bodies_around(op))
            if body in around and apart.isdisjoint(around):
                bodies.update(around[: around.index(body)])
        loops = {node.label for node in graph.fused_loops}
        for each in bodies - {body}:
            if source.bodies[each].caller in loops:
                self._note_fused_loop(each)
        return bodies

    def _note_early_starters(self, graph: Graph, owners: Owners) -> None:
        """On the CPU, a kernel that reads nothing cannot be made to wait for a marker."""
        for each in graph.without_operands if self._on_cpu else ():
            for node in graph.kernels[each]:
                for op in owners.of(node) if node.bytes() >= _LARGE else ():
                    self.findings.caveats.setdefault(self._source.ops[op].group, _EARLY_START)

    def _note_fused_loop(self, body: int) -> None:
        source, self.findings.hides_layers = self._source, True
        outside = source.bodies[body].outside
        for group in (each for each, within in enumerate(source.body_of_group) if within == body):
            for replica, at in source.groups[group].positions.items():
                start = outside.get(replica)
                if not start or (start.owner, start.step) != (at.owner, at.step):
                    raise ValueError("XLA has made a loop of whole steps into one kernel")
            if source.groups[group].entered:
                self.findings.caveats[group] = _FUSED_LOOP

    def _ops_of(
        self, graph: Graph, owners: Owners, indices: Mapping[int, int]
    ) -> dict[int, list[Op]]:
        """XLA computes a cheap op again in each kernel that reads it. The earliest owns it."""
        sources = self._source.ops
        reducing = [each for each in self._source.reducing_groups if each in indices]

        def last_op(kernel: int) -> int:
            return max((op for node in graph.kernels[kernel] for op in owners.of(node)), default=0)

        def charged(node: Node) -> Iterator[Op]:
            ops, size = owners.of(node), node.bytes()
            flops = node.flops() if node.is_product else 0
            if reducing and node.is_collective:
                after = max((sources[op].group for op in ops), default=0)
                yield Op(indices[next((x for x in reducing if x >= after), reducing[-1])], size)
                return
            if not ops:
                yield Op(None, size, flops)
            whole = sum(sources[op].elements for op in ops)
            for op in ops:
                share = sources[op].elements / whole if 0 < whole < float("inf") else 1 / len(ops)
                yield Op(indices.get(sources[op].group), size * share, flops * share)
                is_library = node.is_product and node.opcode == "custom-call"
                for each in owners.absorbed_by(op) if is_library else ():
                    yield Op(indices.get(sources[each].group), size * share / 2)

        homes: dict[Hashable, int] = {}
        result = {}
        for kernel in sorted(graph.kernels, key=last_op):
            nodes = graph.kernels[kernel]
            own = [
                node
                for node in nodes
                if not node.is_indexing
                if homes.setdefault((node.label, node.opcode), kernel) == kernel
                or node.label is None
                or node.is_product
                or node is nodes[-1]
            ]
            result[kernel] = [op for node in own or nodes for op in charged(node)]
        return result
