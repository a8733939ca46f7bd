"""Compare the programs that XLA makes of two steps. Neither is run."""

from functools import cache
from hashlib import sha1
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


def compiled_program(step, device="CPU:0"):
    """Of the first function with weights that `step` calls."""
    calls = []

    def intercept(self, name, arguments, outputs, original=context.Context.call_function):
        if "_XlaMustCompile" not in self.get_function_def(name.decode()).attr:
            return original(self, name, arguments, outputs)
        calls.append((name.decode(), arguments))
        raise _Stop

    with mock.patch.object(context.Context, "call_function", intercept), pytest.raises(_Stop):
        step()
    ((name, arguments),) = calls
    device = f"/job:localhost/replica:0/task:0/device:{device}"
    stage = "optimized_hlo_proto_serialized"
    ir = context.context().get_compiler_ir(device, None, name, [], arguments, stage)
    return _read(hlo_pb2.HloProto.FromString(ir))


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
            parts += [digest(callee, computations[callee].root_id), repr(kernels(callee)).encode()]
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
