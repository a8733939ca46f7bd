"""Add markers to a scheduled computation, as custom calls that change no buffer and no kernel."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, MutableSequence, Sequence
from itertools import count
from typing import Any, NamedTuple

from layerclock._frameworks.xla import hlo
from layerclock._frameworks.xla.graph import CONTROL_FLOW, NO_KERNEL
from layerclock._runtime.session import Replica
from layerclock._runtime.stamps import Stamps

MARK, THREAD_ID = "layerclock_mark", "layerclock_thread_id"


class ThreadId(NamedTuple):
    """Where markers on the CPU learn which thread they run for."""

    program: int  # a loop or branch gets the id with which this program last began
    is_parameter: bool


def runs_on_a_stream(module: Any) -> bool:
    """A module does not name its platform, but only the GPU's scheduler leaves this note."""
    return b"fingerprint_before_lhs" in module.frontend_attributes


def attributes(stamps: Stamps, devices: Mapping[Replica, int] | None, is_last: bool) -> str:
    """Those of a marker, or "" if none is needed. The handlers in `src/cpp/xla` read them."""
    arrays = {"stamps": [number for own in stamps.values() for number in own]}
    if not (arrays["stamps"] or (is_last and devices is not None)):
        return ""
    flags = []
    if devices is not None:
        by_device = sorted(stamps, key=devices.__getitem__)
        arrays["stamps"] = [number for replica in by_device for number in stamps[replica]]
        arrays["devices"] = [devices[x] for x in by_device for _ in stamps[x][::3]]
        flags.append(f"last = {str(is_last).lower()}")
    lists = (
        f"{name} = array<i32{': ' * bool(numbers)}{', '.join(str(int(x)) for x in numbers)}>"
        for name, numbers in arrays.items()
    )
    return f"{{{', '.join([*lists, *flags])}}}"


def insert(
    module: Any,
    computation: Any,
    schedule: MutableSequence[int],
    markers: Mapping[int | None, str],
    thread_id: ThreadId,
) -> None:
    """`markers` has the attributes of that before each kernel, and under None of the last."""
    editor = _Editor(computation)
    if runs_on_a_stream(module):  # which runs them in the order of the schedule
        for each in [*schedule, None]:
            if markers.get(each):
                editor.add_marker(markers[each])
            editor.order += [] if each is None else [each]
    else:
        _insert_on_cpu(editor, schedule, markers, thread_id)
    schedule[:] = editor.order


def _insert_on_cpu(
    editor: _Editor,
    schedule: Sequence[int],
    markers: Mapping[int | None, str],
    thread_id: ThreadId,
) -> None:
    """The CPU's runtime starts a kernel as soon as earlier ones are done with its buffers.

    So a marker reads what the kernels before it wrote, and claims to overwrite something that each
    kernel after it reads. All markers claim the thread id, which keeps them in order.
    """
    segments: list[tuple[str, list[int]]] = [("", [])]
    for each in schedule:
        if markers.get(each):
            segments.append((markers[each], []))
        segments[-1][1].append(each)
    segments.append((markers[None], []))

    token, finished = None, list[int]()
    for written, members in segments:
        members = editor.place_views(members)
        if written:
            token = editor.add_thread_id(thread_id) if token is None else token
            claimed = dict.fromkeys([token, *editor.first_inputs(members)])
            read = [each for each in editor.last_results(finished) if each not in claimed]
            editor.add_marker(written, list(claimed), read)
        editor.place(members)
        finished = members


class _Editor:
    def __init__(self, computation: Any) -> None:
        self._computation = computation
        self._instructions = {each.id: each for each in computation.instructions}
        self._ids = count(max(self._instructions) + 1)
        self.order: list[int] = []
        self._placed: set[int] = set()

    def place(self, members: Sequence[int]) -> None:
        self.order += (each for each in members if each not in self._placed)
        self._placed.update(members)

    def place_views(self, members: Sequence[int]) -> list[int]:
        """Place those that need no kernel of this segment, for its marker. Return the rest."""
        for each in map(self._instructions.__getitem__, members):
            needed = (*each.operand_ids, *each.control_predecessor_ids)
            if each.opcode in NO_KERNEL and self._placed.issuperset(needed):
                self.place([each.id])
        return [each for each in members if each not in self._placed]

    def first_inputs(self, members: Sequence[int]) -> Iterator[int]:
        """An input of each kernel that does not already wait for one that is held back."""
        inside, held = set(members), set[int]()
        for each in map(self._instructions.__getitem__, members):
            arrays = [array for operand in each.operand_ids for array in self._arrays_in(operand)]
            ready = [array for array in arrays if array not in inside]
            if each.opcode in (*CONTROL_FLOW, "call"):  # it need not touch them all
                yield from ready
            elif held.isdisjoint(each.operand_ids):
                if each.opcode in NO_KERNEL or not ready:
                    continue
                yield min(ready, key=lambda array: self._opcode(array) == "constant")
            held.add(each.id)

    def last_results(self, members: Sequence[int]) -> list[int]:
        """The kernels for which no other in the segment waits."""
        awaited: set[int] = set()
        for each in map(self._instructions.__getitem__, reversed(members)):
            is_kernel = each.opcode not in NO_KERNEL
            if each.opcode not in CONTROL_FLOW and (is_kernel or each.id in awaited):
                awaited.update(each.operand_ids)
        return [x for x in members if x not in awaited and self._opcode(x) not in NO_KERNEL]

    def add_thread_id(self, thread_id: ThreadId) -> int:
        operands = []
        if thread_id.is_parameter:
            parameters = (x for x in self._instructions.values() if x.opcode == "parameter")
            last = max(parameters, key=lambda each: each.parameter_number)
            if last.shape.element_type != hlo.S32 or last.shape.dimensions:
                raise ValueError("the thread's id is not the program's last parameter")
            self.place(operands := [last.id])
        scalar = hlo.Shape(element_type=hlo.S32, layout={})
        config = f"{{program = {thread_id.program} : i64}}"
        return int(self._add_call(THREAD_ID, config, scalar, operands).id)

    def add_marker(
        self, config: str, claimed: Sequence[int] = (), read: Sequence[int] = ()
    ) -> None:
        shapes = [self._instructions[each].shape for each in claimed]
        marker = self._add_call(
            MARK,
            config,
            hlo.Shape(element_type=hlo.TUPLE, tuple_shapes=shapes),
            [*claimed, *read],
        )
        for index in range(len(claimed)):
            marker.output_operand_aliasing.add(output_shape_index=[index], operand_index=index)

    def _add_call(self, target: str, config: str, shape: Any, operands: Sequence[int]) -> Any:
        number = next(self._ids)
        call = self._instructions[number] = self._computation.instructions.add(
            id=number,
            name=f"{target}.{self._computation.id}.{number % 2**32}",
            opcode="custom-call",
            shape=shape,
            operand_ids=operands,
            custom_call_target=target,
            custom_call_has_side_effect=True,
            custom_call_api_version=hlo.TYPED_FFI,
            backend_config=config.encode(),
        )
        self.place([number])
        return call

    def _arrays_in(self, number: int) -> list[int]:
        instruction = self._instructions[number]
        if instruction.opcode == "tuple":
            return [array for each in instruction.operand_ids for array in self._arrays_in(each)]
        return [] if instruction.shape.element_type in (hlo.TUPLE, hlo.TOKEN) else [number]

    def _opcode(self, number: int) -> str:
        return str(self._instructions[number].opcode)
