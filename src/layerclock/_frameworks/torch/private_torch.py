"""Every private PyTorch name that layerclock uses."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any, NamedTuple

import torch
from torch.compiler import is_compiling
from torch.nn.modules.loss import _Loss as Loss

from layerclock._frameworks.patching import Function
from layerclock._frameworks.versions import release
from layerclock._model.records import Phase

__all__ = ["Loss"]

# Each thread numbers the autograd nodes that it makes.
next_node_number: Callable[[], int] = torch._C._autograd._get_sequence_nr
_eval_frame = torch._C._dynamo.eval_frame
is_tracing: Callable[[], Any] = torch._C._get_tracing_state


# Its hook gets (original, roots, gradients, keep_graph, create_graph, ...).
BACKWARD_PASS = torch.autograd, "_engine_run_backward"

# `Module.__call__` calls the first of these, unless the second is set.
CALL_METHOD, COMPILED_ATTRIBUTE, CHILDREN_ATTRIBUTE = (
    "_call_impl",
    "_compiled_call_impl",
    "_modules",
)

_FSDP = (
    "torch.distributed.fsdp._fully_shard._fsdp_param_group",
    "torch.distributed._composable.fsdp._fsdp_param_group",  # its older place
)
_COLLECTIVES = (
    "all_gather all_gather_into_tensor all_gather_object all_reduce all_to_all all_to_all_single "
    "barrier broadcast broadcast_object_list reduce reduce_scatter reduce_scatter_tensor"
)
# The functions that are a phase, by their module. A release may lack any of them.
PHASE_FUNCTIONS: dict[Phase, dict[str, str]] = {
    "data": {
        "torch.utils.data.dataloader": "DataLoader.__iter__ _BaseDataLoaderIter.__next__",
        "accelerate.data_loader": "send_to_device",
        "transformers.trainer": "Trainer.get_batch_samples Trainer._prepare_inputs",
        "lightning.pytorch.strategies.strategy": "Strategy.batch_to_device",
        "pytorch_lightning.strategies.strategy": "Strategy.batch_to_device",
    },
    "loss": {"transformers.loss.loss_utils": "fixed_cross_entropy"},
    "optimizer": {
        "torch.optim.optimizer": "Optimizer.zero_grad",
        "torch.nn.modules.module": "Module.zero_grad",
        "torch.nn.utils": "clip_grad_norm_ clip_grad_value_",
        "torch.nn.utils.clip_grad": "_get_total_norm _clip_grads_with_norm_",
        "torch.amp.grad_scaler": "GradScaler.unscale_ GradScaler.step GradScaler.update",
    },
    "reduce": {
        "torch.distributed": _COLLECTIVES,
        "torch.nn.parallel.distributed": "DistributedDataParallel._pre_forward",
        "torch.distributed.fsdp._runtime_utils": "_unshard _reduce_grad _reduce_grad_no_shard",
        **dict.fromkeys(
            _FSDP,
            "FSDPParamGroup.unshard FSDPParamGroup.wait_for_unshard FSDPParamGroup.post_backward "
            "FSDPParamGroup.finalize_backward",
        ),
    },
}


def stock_call() -> Any:
    """`Module.__call__`, as PyTorch defines it."""
    return vars(torch.nn.Module).get("_wrapped_call_impl")


def number_of(node: Any) -> int | None:
    """None for a node that adds to a weight's gradient."""
    number: int = node._sequence_nr()
    return None if number == 2**64 - 1 else number


def after_last_node(callback: Callable[[], None]) -> None:
    """Call it when the pass under way has run all its nodes, before any wait for other ranks."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def hide_from_compiler(function: Function) -> None:
    """Else all compiled models would start in this one function, and share its compile limit."""
    if hasattr(_eval_frame, "skip_code"):  # the older way
        _eval_frame.skip_code(function.__code__)
        return
    actions = _eval_frame._FrameAction
    strategy = _eval_frame._FrameExecStrategy(actions.SKIP, actions.DEFAULT)
    _eval_frame.set_code_exec_strategy(function.__code__, strategy)


def _swap_out_callback() -> Any:
    """How to ask an older PyTorch whether `torch.compile` would take the next Python call."""
    callback = _eval_frame.set_eval_frame(None)
    _eval_frame.set_eval_frame(callback)
    return callback


hide_from_compiler(_swap_out_callback)
# The getter of PyTorch 2.6 and 2.7 drops a reference to its result, which ends in a crash.
compiler_is_watching: Callable[[], Any] = (
    _eval_frame.get_eval_frame_callback
    if release(torch.__version__) >= (2, 8)
    else _swap_out_callback
)


def outside_compiler(function: Function, /, *args: Any) -> Any:
    """Within a compiled function, Dynamo would compile each function of ours that runs."""
    callback = _eval_frame.set_eval_frame(None)
    try:
        return function(*args)
    finally:
        _eval_frame.set_eval_frame(callback)


def around(hook: Function, original: Function, /, *args: Any) -> Any:
    """Call `hook(original, *args)`, so that Dynamo sees what `original` calls and nothing else."""
    callback = _eval_frame.set_eval_frame(None)
    try:
        return hook(partial(_under_compiler, callback, original), *args)
    finally:
        _eval_frame.set_eval_frame(callback)


def stand_in(original: Function, hook: Function) -> Function:
    """It calls `hook(original, args, kwargs)`, unless Dynamo takes the call into a graph."""

    @wraps(original)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return original(*args, **kwargs)
        if compiler_is_watching():
            return around(hook, original, args, kwargs)
        return hook(original, args, kwargs)

    hide_from_compiler(hooked)
    return hooked


def script_as(stand_in: Any, original: Function) -> None:
    """TorchScript cannot compile a hook, so it gets the function that the hook replaces."""
    stand_in.__prepare_scriptable__ = lambda: original


def _under_compiler(callback: Any, function: Function, /, *args: Any, **kwargs: Any) -> Any:
    try:
        _eval_frame.set_eval_frame(callback)
        return function(*args, **kwargs)
    finally:
        _eval_frame.set_eval_frame(None)


for _each in (outside_compiler, around, _under_compiler):
    hide_from_compiler(_each)


def child_of(module: Any, name: str) -> Any:
    children = module._modules
    return children[name] if name in children else None  # noqa: SIM401  # a scripted one has no get


def is_in_backward_pass() -> bool:
    """On this thread, which may be one of the engine's."""
    return bool(torch._C._current_graph_task_id() != -1)


def has_step_hooks(optimizer: Any) -> bool:
    """`Optimizer.__init__` adds them, and many a wrapper does not call that."""
    return hasattr(type(optimizer).step, "hooked")


def uncompiled(module: Any) -> Any:
    """The module that `torch.compile` was given, if `module` is what it returned."""
    while "_orig_mod" in (children := getattr(module, "__dict__", {}).get("_modules", ())):
        module = children["_orig_mod"]  # a scripted module's children have no `get`
    return module


def is_replica(module: Any) -> bool:
    """Whether it is one of the copies that `DataParallel` makes for each call."""
    return "_is_replica" in vars(module)


def is_compiled(module: Any) -> bool:
    in_place = getattr(module, COMPILED_ATTRIBUTE, None) is not None
    return in_place or uncompiled(module) is not module


def graphs_compiled() -> int:
    utils = sys.modules.get("torch._dynamo.utils")
    return int(utils.counters.get("stats", {}).get("unique_graphs", 0)) if utils else 0


class OpFacts(NamedTuple):
    is_composite: bool = False  # it does all its work through other ops
    is_pointwise_or_view: bool = False
    changes_view: bool = False  # in place, as `unsqueeze_` does
    changed: frozenset[int] = frozenset()  # the positions of the arguments that it writes
    outs: frozenset[int] = frozenset()  # of those that it only writes


@cache
def facts_of(name: str, overload: str) -> OpFacts:
    """For a name such as "aten::add". TorchScript has ops that the dispatcher does not know."""
    namespace, _, short = name.partition("::")
    try:
        packet = getattr(getattr(torch.ops, namespace), short)
        op = getattr(packet, overload or "default")
        has = partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
        is_composite = has("CompositeImplicitAutograd") and not (has("CPU") or has("CUDA"))
    except (AttributeError, RuntimeError):
        return OpFacts()
    arguments = op._schema.arguments
    changed = {i for i, x in enumerate(arguments) if x.alias_info and x.alias_info.is_write}
    changes_view = torch.Tag.inplace_view in op.tags
    # The form that works in place may lack the tag.
    plain = getattr(getattr(torch.ops, namespace), short.removesuffix("_"), packet)
    tags = {tag for each in plain.overloads() for tag in getattr(plain, each).tags}
    return OpFacts(
        is_composite and namespace == "aten",  # another library's may call any code
        torch.Tag.pointwise in tags or op.is_view or changes_view,
        changes_view,
        frozenset(changed),
        frozenset(i for i in changed if arguments[i].kwarg_only),
    )


def local_part(tensor: Any) -> Any:
    """What this process holds of a tensor that may be sharded."""
    return getattr(tensor, "_local_tensor", tensor)


def storage_id(tensor: Any) -> int | None:
    """As the op log names it. None for a tensor without one, such as a sparse one."""
    try:
        return int(local_part(tensor).untyped_storage()._cdata)
    except (RuntimeError, ValueError):
        return None


def sparse_parts(tensor: Any) -> list[Any]:
    """The public methods refuse a tensor that is not coalesced."""
    return [tensor._indices(), tensor._values()]


def product_for(dtype: Any, device: Any) -> Function:
    if dtype is torch.int8:
        return torch._int_mm  # type: ignore[no-any-return]
    if dtype.is_floating_point and dtype.itemsize == 1:
        one = torch.ones((), device=device)
        return partial(torch._scaled_mm, scale_a=one, scale_b=one, out_dtype=torch.bfloat16)
    return torch.mm  # type: ignore[no-any-return]


def version_of(tensor: Any) -> int | None:
    """Each change in place adds to it. A tensor made under `inference_mode` has none."""
    return None if tensor.is_inference() else int(tensor._version)


def update_functions(kind: type) -> tuple[list[tuple[Any, str]], list[tuple[Any, str]]]:
    """Of one of PyTorch's own optimizers, each with its module or class.

    First come those that loop over their first argument, the weights. Then the others that
    allocate memory.
    """
    bases = [each for each in kind.__mro__ if f"{each.__module__}.".startswith("torch.optim.")]
    # Adafactor and Muon are in private modules, and give "torch.optim" as theirs.
    homes = [x for y in bases for x in (y.__module__, f"torch.optim._{y.__name__.lower()}")]
    modules = [sys.modules[each] for each in homes if each in sys.modules]
    names = [(module, name) for module in modules for name in vars(module)]
    loops = [(module, name) for module, name in names if name.startswith("_single_tensor_")]
    if issubclass(kind, torch.optim.SparseAdam):
        loops.append((sys.modules["torch.optim._functional"], "sparse_adam"))
    others = [(module, name) for module, name in names if name.startswith("_multi_tensor_")]
    return loops, others + [(each, "_init_group") for each in bases if "_init_group" in vars(each)]


# The handle of this thread's current stream on a GPU. A build without CUDA has none.
raw_stream: Callable[[int], int] = getattr(torch._C, "_cuda_getCurrentRawStream", int)
