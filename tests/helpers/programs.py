"""Read the program that XLA makes of a step, without running it."""

import re
from collections import defaultdict
from functools import cache
from hashlib import sha1
from itertools import pairwise
from typing import NamedTuple
from unittest import mock

import pytest
from tensorflow.compiler.xla.service import hlo_pb2
from tensorflow.python.eager import context

NO_KERNEL = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast"}
NAMES = "id name metadata operand_ids control_predecessor_ids called_computation_ids original_value"


class Program(NamedTuple):
    kernels: list  # in the order of the schedule: what each computes, and from what
    markers: int
    scratch_bytes: int


class _Stop(BaseException):
    pass


def first_compiled_call(step):
    """The name and the arguments of the function. `step` is stopped there."""
    calls = []

    def intercept(self, name, arguments, outputs, original=context.Context.call_function):
        if "_XlaMustCompile" not in self.get_function_def(name.decode()).attr:
            return original(self, name, arguments, outputs)
        calls.append((name.decode(), arguments))
        raise _Stop

    with mock.patch.object(context.Context, "call_function", intercept), pytest.raises(_Stop):
        step()
    return calls[0]


def compiled_program(step, device="CPU:0"):
    return _read(compiled_proto(step, device))


def compiled_proto(step, device="CPU:0"):
    name, arguments = first_compiled_call(step)
    device = f"/job:localhost/replica:0/task:0/device:{device}"
    stage = "optimized_hlo_proto_serialized"
    ir = context.context().get_compiler_ir(device, None, name, [], arguments, stage)
    return hlo_pb2.HloProto.FromString(ir)


def _read(proto):
    module = proto.hlo_module
    computations = {each.id: each for each in module.computations}
    instructions = {c.id: {each.id: each for each in c.instructions} for c in module.computations}

    def is_ours(instruction):
        return instruction.custom_call_target.startswith("layerclock")

    @cache
    def digest(computation, number):
        instruction, bare = instructions[computation][number], hlo_pb2.HloInstructionProto()
        bare.CopyFrom(instruction)
        for name in NAMES.split():
            bare.ClearField(name)
        if not any(bare.precision_config.operand_precision):  # reading a module adds defaults
            bare.ClearField("precision_config")
        parts = [bare.SerializeToString(deterministic=True)]
        parts += [digest(computation, each) for each in instruction.operand_ids]
        for callee in instruction.called_computation_ids:
            parts += [
                digest(callee, computations[callee].root_id),
                repr(sorted(kernels(callee))).encode(),
            ]
        return sha1(b"".join(parts)).digest()

    def kernels(computation):
        sequences = module.schedule.sequences
        order = sequences[computation].instruction_ids if computation in sequences else ()
        return [
            (each.opcode, digest(computation, each.id))
            for each in map(instructions[computation].get, order)
            if each.opcode not in NO_KERNEL and not is_ours(each)
        ]

    for computation in module.computations:  # operands first, or the recursion would be too deep
        for each in computation.instructions:
            digest(computation.id, each.id)
    allocations = proto.buffer_assignment.buffer_allocations
    return Program(
        kernels(module.entry_computation_id),
        sum(is_ours(each) for c in module.computations for each in c.instructions),
        sum(x.size for x in allocations if not (x.is_entry_computation_parameter or x.is_constant)),
    )


def between_markers(proto):
    """Each kernel that has an operand, with the stamps of the marker before it.

    The CPU's runtime orders two kernels only if one writes memory that the other touches. This
    proves from XLA's assignment of buffers that each is held between two neighbouring markers.
    """
    module, assignment = proto.hlo_module, proto.buffer_assignment
    entry = next(each for each in module.computations if each.id == module.entry_computation_id)
    by_id = {each.id: each for each in entry.instructions}
    places = {
        each.logical_buffer_id: (allocation.index, each.offset, each.offset + each.size)
        for allocation in assignment.buffer_allocations
        for each in allocation.assigned
    }
    located = [(each.defined_at, each.id) for each in assignment.logical_buffers]
    located += [(each.location, each.source_buffer_id) for each in assignment.buffer_aliases]
    defined = defaultdict(dict)
    for location, buffer in located:
        defined[location.instruction_id][tuple(location.shape_index)] = places[buffer]

    def memory(number, index=()):
        """Of the arrays in a result. A view has that of its operand."""
        each = by_id[number]
        if each.opcode in ("bitcast", "get-tuple-element"):
            within = (each.tuple_index, *index) if each.opcode != "bitcast" else ()
            return memory(each.operand_ids[0], within)
        arrays = {at: x for at, x in defined[number].items() if at or not each.shape.tuple_shapes}
        return {place for at, place in arrays.items() if at[: len(index)] == index}

    def overlap(first, second):
        return any(a[0] == b[0] and a[1] < b[2] and b[1] < a[2] for a in first for b in second)

    order = module.schedule.sequences[entry.id].instruction_ids
    kernels = [by_id[each] for each in order if by_id[each].opcode not in NO_KERNEL]
    writes = [memory(each.id) for each in kernels]
    touches = [memory(each.id).union(*map(memory, each.operand_ids)) for each in kernels]
    waits_for = []
    for i in range(len(kernels)):
        waits_for.append(set())
        for j in reversed(range(i)):
            if j not in waits_for[i] and (
                overlap(writes[i], touches[j]) or overlap(writes[j], touches[i])
            ):
                waits_for[i] |= {j, *waits_for[j]}

    markers = [i for i, each in enumerate(kernels) if each.custom_call_target == "layerclock_mark"]
    assert not [each.name for each in kernels[markers[-1] + 1 :]]
    for opening, closing in pairwise(markers):
        assert opening in waits_for[closing]
        stamps = list(map(int, re.findall(r"-?\d+", kernels[opening].backend_config.decode())))[1:]
        for i in range(opening + 1, closing):
            assert i in waits_for[closing], f"{kernels[i].name} may end late"
            if kernels[i].operand_ids:
                assert opening in waits_for[i], f"{kernels[i].name} may start early"
                yield _opcodes(module, kernels[i]), stamps


def _opcodes(module, instruction):
    called = (each for each in module.computations if each.id in instruction.called_computation_ids)
    return {instruction.opcode, *(inner.opcode for each in called for inner in each.instructions)}
