"""Every private TensorFlow name that layerclock uses."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import cache
from typing import Any

from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.python import pywrap_tfe
from tensorflow.python.data.experimental.ops import distribute as data_distribute
from tensorflow.python.data.ops.iterator_ops import OwnedIterator
from tensorflow.python.distribute import distribute_lib, input_lib, mirrored_run
from tensorflow.python.eager import (
    backprop,
    backprop_util,
    context,
    execute,
    imperative_grad,
    record,
)
from tensorflow.python.eager.polymorphic_function import polymorphic_function
from tensorflow.python.eager.polymorphic_function.atomic_function import (
    AtomicFunction,
    InterpolateRuntimeError,
)
from tensorflow.python.framework import constant_op, dtypes, kernels, op_def_registry, ops
from tensorflow.python.framework.errors import OpError
from tensorflow.python.framework.tensor import TensorSpec
from tensorflow.python.ops import (
    control_flow_util,
    gen_math_ops,
    gradients_util,
    handle_data_util,
    resource_variable_ops,
    stateful_random_ops,
)
from tensorflow.python.ops.parallel_for import control_flow_ops as parallel_for
from tensorflow.python.profiler import trace
from tensorflow.python.saved_model import save_context

from layerclock._frameworks.patching import Function, patch, wrap

__all__ = ["AttrValue", "FunctionDef", "NodeDef"]

EagerTensor = ops.EagerTensor
shape_of: Callable[[Any], tuple[int, ...]] = EagerTensor._shape_tuple
default_graph = ops.get_default_graph
is_saving = save_context.in_save_context
# Older releases keep a flag where newer ones have a function.
profiler_is_recording: Callable[[], bool] = (
    trace.enabled if callable(trace.enabled) else lambda: trace.enabled
)
tape_is_active = record.could_possibly_record
off_the_tape = record.stop_recording

# What is hooked, with the arguments that a hook gets after the original function.

# (...) runs a whole backward pass, of a tape or of a graph.
BACKWARD_PASSES = [(imperative_grad, "imperative_grad"), (gradients_util, "_GradientsHelper")]
# (type, inputs, attrs, outputs) puts an op on the tape from Python.
OP_RECORDING = [(execute, "record_gradient")]
# (type, outputs, inputs, backward_function, ...) puts that function on the tape.
FUNCTION_RECORDING = [(record, "record_operation"), (record, "record_operation_backprop_only")]
# (scope, op, ...) differentiates one op of a graph.
GRAPH_GRADIENTS = [(gradients_util, "_MaybeCompile")]
# (terms, ...) adds tensors, among them the gradients of one tensor.
GRADIENT_SUMS = [(gen_math_ops, "add_n"), (backprop_util, "AggregateIndexedSlicesGradients")]
# (...) traces a loop body and rewrites it, as `vectorized_map` does.
VECTORISING = [(parallel_for, "_pfor_impl")]
# (value, ...) makes an eager tensor of `value`, on a GPU if there is one.
CONVERSIONS = [(constant_op, "convert_to_eager_tensor")]
# (function, *tensors) runs a traced function, or adds a call of it to a graph.
FUNCTION_CALLS = [(AtomicFunction, "call_flat")]
# (strategy, function, args, kwargs) runs the function in a thread for each replica. The threads
# take turns, and change over when one ends or makes a merge call.
REPLICA_CALLS = [(mirrored_run, "_call_for_each_replica")]
# (context, function, args, kwargs) has the main thread run the function for all replicas.
MERGE_CALLS = [(mirrored_run._MirroredReplicaContext, "_merge_call")]
STRATEGY_RUNS = [(distribute_lib.StrategyBase, "run")]
# (strategy, variable, function, ...) runs the function on each copy of the variable.
UPDATES = [(distribute_lib.StrategyExtendedV2, "update")]
DATA_METHODS = [
    (iterator, name)
    for iterator in (OwnedIterator, input_lib.DistributedIteratorBase)
    for name in ("__next__", "get_next", "get_next_as_optional")
]
REDUCE_METHODS = [
    (distribute_lib.StrategyBase, "reduce"),
    (distribute_lib.StrategyExtendedV2, "reduce_to"),
    (distribute_lib.StrategyExtendedV2, "batch_reduce_to"),
    (distribute_lib.ReplicaContextBase, "all_reduce"),
]


def executing_eagerly() -> bool:
    """`tf.executing_eagerly` in one call rather than three, as every hook starts with it."""
    current = context._context
    return current._thread_local_data.is_eager if current else context.executing_eagerly()  # type: ignore[no-any-return]


# Gradients


def hook_tape_gradients(undo: ExitStack, hook: Function) -> None:
    """`hook(original, type, attrs, ...)` differentiates one op on a tape."""
    undo.callback(pywrap_tfe.TFE_Py_RegisterGradientFunction, backprop._gradient_function)
    pywrap_tfe.TFE_Py_RegisterGradientFunction(wrap(backprop._gradient_function, hook))


def registered_gradient(op_type: str) -> Function:
    function: Function = ops._gradient_registry.lookup(op_type)
    return function


def record_identity(op_type: str, tensor: Any, output: Any, gradient: Function) -> None:
    """Have tapes and `tf.gradients` differentiate a copy of `tensor` with `gradient`.

    Unlike `tf.custom_gradient`, this leaves no name in the graph.
    """
    if not isinstance(output, EagerTensor):
        output.op._gradient_function = lambda _op, incoming: gradient(incoming)
    record.record_operation(
        op_type, [output], [tensor], lambda incoming: [gradient(incoming)], lambda same: [same]
    )


def copy_keras_attributes(tensor: Any, output: Any) -> None:
    """Keras keeps a mask, and the logits of a softmax, on the tensor itself."""
    for name, value in list(vars(tensor).items()):
        if name.startswith("_keras"):
            setattr(output, name, value)


def op_callbacks() -> list[Function]:
    """This thread's functions that are called after each op. The list may be edited."""
    callbacks: list[Function] = context.context().op_callbacks
    return callbacks


# Single ops


def hook_eager_ops(undo: ExitStack, hook: Function) -> None:
    """`hook(type, inputs, outputs, attrs)` hears each op that has run, and no function.

    Op callbacks would miss the slow path, and be given a variable's value without the variable.
    """

    def tell(op_type: str, inputs: Sequence[Any], outputs: Any, attrs: Sequence[Any]) -> None:
        hook(op_type, inputs, outputs or (), dict(zip(attrs[::2], attrs[1::2], strict=False)))

    def fast(original: Function, current: Any, op_type: str, name: Any, *rest: Any) -> Any:
        outputs, arguments = original(current, op_type, name, *rest), _arguments_of(op_type)
        inputs = [
            each
            for is_list, value in zip(arguments or (), rest, strict=False)
            for each in (value if is_list else [value])
        ]
        listed = [outputs] if isinstance(outputs, EagerTensor) else outputs
        flat = [x for each in listed or () for x in (each if isinstance(each, list) else [each])]
        tell(op_type, inputs, flat, rest[len(arguments or ()) :])
        return outputs

    def slow(
        original: Function,
        op_name: Any,
        num_outputs: int,
        inputs: Any,
        attrs: Any,
        *rest: Any,
        **more: Any,
    ) -> Any:
        outputs = original(op_name, num_outputs, inputs, attrs, *rest, **more)
        op_type = op_name.decode() if isinstance(op_name, bytes) else op_name
        if _arguments_of(op_type) is not None:
            tell(op_type, inputs, outputs, attrs or ())
        return outputs

    patch(undo, pywrap_tfe, "TFE_Py_FastPathExecute", fast)
    patch(undo, execute, "execute", slow)


def _arguments_of(op_type: str) -> list[bool] | None:
    """Whether each input of an op is a list. None for a function."""
    if (signature := op_def_registry.get(op_type)) is None:
        return None
    return [bool(each.number_attr or each.type_list_attr) for each in signature.input_arg]


def run_on_cpu(
    op_type: str, arrays: list[Any], attrs: Mapping[str, Any], results: int
) -> list[Any]:
    """From arrays to arrays, unseen by any tape or hook."""
    flat = tuple(each for pair in attrs.items() for each in pair)
    with ops.device("CPU:0"):
        inputs = [constant_op.constant(each) for each in arrays]
        outputs = execute.quick_execute(op_type.encode(), results, inputs, flat, context.context())
    return [each._numpy() for each in outputs]


def add_op(graph: Any, op_type: str, inputs: list[Any], attrs: Mapping[str, Any]) -> Any:
    return graph._create_op_internal(op_type, inputs, attrs=attrs, compute_device=False)


# Modules, devices and seeds

TfFunction = polymorphic_function.Function


def held_by(holder: Any, kinds: tuple[type, ...], recursive: bool = False) -> list[Any]:
    """What a `tf.Module` holds in its attributes. Nothing, for any other holder."""
    flatten = getattr(holder, "_flatten", None)
    return list(flatten(recursive, lambda value: isinstance(value, kinds))) if flatten else []


def handles_of(weights: Iterable[Any]) -> Iterator[Any]:
    """The resource tensors of Keras's or TensorFlow's variables, mirrored or not."""
    for weight in weights:
        variable = getattr(weight, "_value", weight)
        for part in getattr(variable, "_values", [variable]):
            yield getattr(part, "_handle", None)


def held_in(handle: Any) -> tuple[Any, tuple[int, ...] | None] | None:
    """The dtype and shape of the variable that an eager handle refers to."""
    data = getattr(handle, "_handle_data", None)
    if data is None or not data.shape_and_type:
        return None
    shape, dtype = data.shape_and_type[0].shape, data.shape_and_type[0].dtype
    sizes = tuple(each.size for each in shape.dim)
    return dtypes.as_dtype(dtype), None if shape.unknown_rank or -1 in sizes else sizes


def variable_id(weight: Any) -> str | None:
    """The same for a variable of Keras's and the one of TensorFlow's that it wraps."""
    return getattr(getattr(weight, "_value", weight), "_unique_id", None)


def plain_variable(value: Any) -> Any:
    """One that no strategy mirrors."""
    return resource_variable_ops.ResourceVariable(value, trainable=False)


def batch_size_of(dataset: Any) -> int | None:
    """From the definition of a dataset, none of which is read. None if that does not show it."""
    size = int(data_distribute.compute_batch_size(dataset))
    return size if size > 0 else None


def is_default_strategy(strategy: Any) -> bool:
    return strategy is distribute_lib._get_default_strategy()


def device_scope() -> str:
    """The device that a `tf.device` block has chosen for eager ops, if it names a type."""
    current = context.context()
    return str(current.device_name) if current.device_spec.device_type else ""


def op_seeds() -> Any:
    """The `random.Random` from which eager ops draw their seeds, once a global seed is set."""
    return getattr(context.context(), "_rng", None)


def global_generator() -> Any:
    """None until it has been used."""
    return stateful_random_ops.global_generator


def replica_of_this_thread() -> int:
    return int(getattr(threading.current_thread(), "replica_id", 0))


# Graphs and functions


def trace_count() -> int:
    """A number that grows with every tensor made."""
    return int(ops.uid())


def tensor_id(tensor: Any) -> int:
    """The `trace_count` at which it was made."""
    return int(tensor._id)


def has_been_traced(function: Any, depth: int = 6) -> bool:
    """Whether a `tf.function` has, be it one that this Python function closes over."""
    if isinstance(function, TfFunction):
        return bool(function.experimental_get_tracing_count())
    if not (depth and inspect.isfunction(function)):
        return False
    inner = inspect.getclosurevars(function).nonlocals.values()
    return any(has_been_traced(each, depth - 1) for each in inner)


def is_tracing() -> bool:
    """True too under `tf.init_scope`, where ops run eagerly."""
    return bool(ops.inside_function())


def is_initializer(function: Any) -> bool:
    """Whether it gives their first values to the variables that a trace has made."""
    return bool(function.name.startswith(b"__inference_initialize_variables_"))


def is_for_xla() -> bool:
    """Whether XLA will compile the graph that is being traced."""
    return bool(control_flow_util.GraphOrParentsInXlaContext(default_graph()))


def op_count(graph: Any) -> int:
    return int(graph.num_operations())


def op_index(op: Any) -> int:
    """The number of ops that its graph held before this one."""
    return int(op._id) - 2  # ids 0 and 1 are the graph's hidden source and sink


def is_op(op_type: str) -> bool:
    """A legacy function is called by a node that has its name for a type."""
    return op_def_registry.get(op_type) is not None


def op_signature(op_type: str) -> Any:
    return op_def_registry.get(op_type) or function_def(op_type).signature


@cache
def runs_on_gpu(op_type: str) -> bool:
    registered = kernels.get_registered_kernels_for_op(op_type).kernel
    return any(each.device_type in ("GPU", "DEFAULT") for each in registered)


def function_def(name: str) -> Any:
    return context.context().get_function_def(name)


def traced_graph(function: Any) -> Any:
    """The graph that a function was made from; None if it was loaded instead."""
    return function._cached_graph


def with_callees(function: Any) -> Iterator[Any]:
    """A function and all that it may call. Some are of a legacy kind, with no graph to read."""
    seen: set[int] = set()
    unvisited = [function]
    while unvisited:
        function = unvisited.pop()
        if id(function) not in seen and isinstance(function, AtomicFunction):
            seen.add(id(function))
            unvisited += function.children
            yield function


def compiles(name: str, graph: Any, extra: list[Any]) -> bool:
    """Whether XLA takes the definition `name`, for the inputs of `graph` and then `extra`."""
    captured = list(graph.external_captures)
    given = graph.inputs[: len(graph.inputs) - len(captured)]
    try:
        specs = [TensorSpec([size or 2 for size in each.shape], each.dtype) for each in given]
        context.context().get_compiler_ir(
            # TensorFlow would find the default device with a random op, which uses up a seed.
            device_name=gen_math_ops.cos(constant_op.constant(0.0)).device,
            platform_name=None,
            function_name=name,
            flat_args=specs,
            captured_inputs=[*captured, *extra],
            stage="hlo",
        )
    except Exception:
        return False
    return True


def register(definition: Any, like: Any) -> Any:
    """Give the runtime a definition, for as long as the result lives."""
    context.context().add_function_def(definition)
    return AtomicFunction(definition.signature.name, context.context(), like.function_type)


def execute_instead(
    function: Any, stand_in: Any, tensors: list[Any], reword: Callable[[str], str]
) -> Any:
    """Run `stand_in` for `function`. An error, once reworded, points to the user's line of code."""
    output_types = function.function_type.flat_outputs
    with InterpolateRuntimeError(function), record.stop_recording():
        try:
            outputs = context.context().call_function(stand_in.name, tensors, len(output_types))
        except OpError as error:
            error._message = reword(error.message)
            raise
    for output, output_type in zip(outputs or (), output_types, strict=True):
        if handle_data := output_type.dtype._handle_data:
            handle_data_util.set_handle_data(output, handle_data.shape_inference)
    return outputs
