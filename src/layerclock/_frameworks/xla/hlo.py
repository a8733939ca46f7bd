"""The parts of XLA's `HloModuleProto` that markers need. Other fields pass through unread."""

from __future__ import annotations

import math
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

# Each field is its type, its name and its number in hlo.proto or xla_data.proto.
_MESSAGES = {
    "Layout": "",
    "Shape": "int32 element_type 2, int64[] dimensions 3, Shape[] tuple_shapes 4, Layout layout 5",
    "Metadata": "string op_name 2",
    "Aliasing": "int64[] output_shape_index 1, int64 operand_index 2",
    "Dot": "int64[] lhs_contracting_dimensions 1",
    "Convolution": "int64 kernel_output_feature_dimension 4",
    "Instruction": """
        string name 1, string opcode 2, Shape shape 3, Metadata metadata 7,
        int64 parameter_number 9, int64 tuple_index 13, Convolution convolution 16,
        string custom_call_target 28, Dot dot 30, int64 id 35, int64[] operand_ids 36,
        int64[] control_predecessor_ids 37, int64[] called_computation_ids 38,
        bytes backend_config 43, bool custom_call_has_side_effect 65,
        Aliasing[] output_operand_aliasing 74, int32 custom_call_api_version 77""",
    "Computation": "Instruction[] instructions 2, int64 id 5, int64 root_id 6",
    "Sequence": "int64[] instruction_ids 1",
    "SequenceEntry": "int64 key 1, Sequence value 2",
    "Schedule": "SequenceEntry[] sequences 1",
    "Module": """
        string name 1, Computation[] computations 3, int64 entry_computation_id 6,
        Schedule schedule 7, bytes frontend_attributes 19""",
}

S32, TUPLE, TOKEN = 4, 13, 17
TYPED_FFI = 4
_ELEMENT_BYTES = {
    element_type: size
    for size, types in {2: (3, 7, 10, 16), 4: (4, 8, 11), 8: (5, 9, 12, 15), 16: (18,)}.items()
    for element_type in types
}


def _message_classes() -> dict[str, Any]:
    file = descriptor_pb2.FileDescriptorProto(name="hlo", package="hlo", syntax="proto3")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for kind, key, number in (each.split() for each in fields.split(",") if each):
            field = message.field.add(name=key, number=int(number))
            field.label = field.LABEL_REPEATED if kind.endswith("[]") else field.LABEL_OPTIONAL
            if (kind := kind.removesuffix("[]")) in _MESSAGES:
                field.type, field.type_name = field.TYPE_MESSAGE, f".hlo.{kind}"
            else:
                field.type = getattr(field, f"TYPE_{kind.upper()}")
    (pool := descriptor_pool.DescriptorPool()).Add(file)
    return {
        name: message_factory.GetMessageClass(pool.FindMessageTypeByName(f"hlo.{name}"))
        for name in _MESSAGES
    }


Module, Shape = map(_message_classes().__getitem__, ("Module", "Shape"))


def leaves(shape: Any) -> list[Any]:
    if shape.element_type != TUPLE:
        return [shape]
    return [leaf for each in shape.tuple_shapes for leaf in leaves(each)]


def elements(shape: Any) -> int:
    """Of a tuple, those of its first array. A library call's scratch space comes after that."""
    return next((math.prod(leaf.dimensions) for leaf in leaves(shape)), 0)


def size_in_bytes(shape: Any) -> int:
    return sum(elements(leaf) * _ELEMENT_BYTES.get(leaf.element_type, 1) for leaf in leaves(shape))
