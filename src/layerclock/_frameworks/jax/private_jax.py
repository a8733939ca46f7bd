"""Every private name of JAX that layerclock uses."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from types import FrameType
from typing import Any

import jax
from jax._src import array, compiler, config, core, pjit, source_info_util
from jax._src.interpreters import ad, batching, partial_eval
from jax._src.lax.lax import optimization_barrier_p
from jax._src.lib import xla_client

from layerclock._frameworks.patching import Function, patch

Var, Tracer = core.Var, core.Tracer
is_untransformed: Callable[[], bool] = core.trace_state_clean

# So that JAX goes on naming the user's line as the source of an op, and not a hook.
source_info_util.register_exclusion(str(Path(__file__).parents[2]))

# Tracing


def is_tracing() -> bool:
    """Whether ops go into a jaxpr. Under `grad` or `vmap` alone, they run one by one."""
    trace = core.trace_ctx.trace
    while trace is not None and not isinstance(trace, partial_eval.DynamicJaxprTrace):
        trace = getattr(trace, "parent_trace", None)
    return trace is not None


def traced_frames() -> list[FrameType]:
    """Those of the functions that are being traced, outermost first."""
    frames, count = list[FrameType](), 0
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_filename == partial_eval.__file__:
            count = len(frames)
        elif source_info_util.is_user_filename(frame.f_code.co_filename):
            frames.append(frame)
        frame = frame.f_back
    return frames[:count][::-1]


def on_name_stack(element: object) -> AbstractContextManager[object]:
    stack = source_info_util.current_name_stack().stack
    return source_info_util.set_name_stack(source_info_util.NameStack((*stack, element)))  # type: ignore[no-any-return]


def transform_of(element: object) -> str | None:
    """Such as "jvp" or "transpose", if that is what this element of a name stack is."""
    return element.name if isinstance(element, source_info_util.Transform) else None


def mapped_sizes(value: Any) -> Iterator[int]:
    """Those of the axes that `vmap` hides, innermost first."""
    while isinstance(value, batching.BatchTracer | ad.JVPTracer | ad.LinearizeTracer):
        if not isinstance(value, batching.BatchTracer):
            value = value.primal
            continue
        if isinstance(value.batch_dim, int):
            yield value.val.shape[value.batch_dim]
        value = value.val


def has_tangent(value: Any) -> bool:
    while isinstance(value, batching.BatchTracer):
        value = value.val
    is_dual = isinstance(value, ad.JVPTracer | ad.LinearizeTracer)
    return is_dual and type(value.tangent) is not ad.Zero


def hook_primitives(undo: ExitStack, hook: Function) -> None:
    """`hook(original, primitive, *operands, **parameters)` applies any primitive."""
    patch(undo, core.Primitive, "bind", hook)


# Jaxprs


def opened(jaxpr: Any) -> Any:
    """Before JAX 0.11, a jaxpr with its constants is a class of its own."""
    return jaxpr if isinstance(jaxpr, core.Jaxpr) else jaxpr.jaxpr


def with_equations(jaxpr: Any, equations: Sequence[Any]) -> Any:
    made = opened(jaxpr).replace(eqns=list(equations))
    return made if isinstance(jaxpr, core.Jaxpr) else jaxpr.replace(jaxpr=made)


def without_dead_code(jaxpr: Any) -> Any:
    inner = opened(jaxpr)
    live, _ = partial_eval.dce_jaxpr(inner, [True] * len(inner.outvars), instantiate=True)
    return with_equations(jaxpr, live.eqns)


def named(equation: Any, name: str) -> Any:
    info = equation.source_info
    return equation.replace(source_info=info.replace(name_stack=info.name_stack.extend(name)))


def last_name(equation: Any) -> str:
    return str(next((each.name for each in reversed(equation.source_info.name_stack.stack)), ""))


def carry_of_scan(equation: Any) -> tuple[int, int]:
    """The number of operands before it, and its own."""
    if "num_carry" in equation.params:  # before JAX 0.11
        return equation.params["num_consts"], equation.params["num_carry"]
    constants, carry, _ = equation.params["ft_in"].unpack()
    return len(constants), len(carry)


def barrier(values: Sequence[Any], reader: Any) -> Any:
    """An equation that hands `values` on to `reader`, and across which XLA does not optimise."""
    results = [Var(each.aval) for each in values]
    return core.new_jaxpr_eqn(
        list(values), results, optimization_barrier_p, {}, set(), reader.source_info, reader.ctx
    )


def source_files(equation: Any) -> Iterator[str]:
    """Those of the calls that led to it within its trace, innermost first."""
    traceback = equation.source_info.traceback
    return (code.co_filename for code in (traceback.raw_frames()[0] if traceback else ()))


# Running


def hook_jitted_calls(undo: ExitStack, hook: Callable[[Any, Function], Any]) -> None:
    """`hook(parameters, run)` may run a jitted function. It returns None to leave that to JAX.

    `run(changes, is_known)` gives the flat results with some other parameters. JAX's fast path
    does not take a function over as long as the hook runs it.
    """

    def call(original: Function, traced: Any, operands: Any, function: Any, *rest: Any) -> Any:
        def run(changes: dict[str, Any], is_known: bool) -> Any:
            parameters = traced.params | changes
            is_special = jaxpr.effects or jaxpr.is_high or jax.config.jax_debug_key_reuse
            if is_known and not is_special:  # a fast path of its own, for the flat operands
                return pjit.jit_p.impl(*operands, **parameters)
            return original(traced._replace(params=parameters), operands, function, *rest)[1]

        jaxpr = traced.params["jaxpr"]
        is_one_op = getattr(function, "_apply_primitive", False)  # as a scan that runs eagerly
        if is_one_op or (results := hook(traced.params, run)) is None:
            return original(traced, operands, function, *rest)
        outputs = jax.tree.unflatten(traced.out_tree, results)
        return outputs, results, traced.out_tree, operands, jaxpr, None, None, []

    patch(undo, pjit, "_run_python_pjit", call)


def hook_waits(undo: ExitStack, hook: Function) -> None:
    """For the calls that wait for an array, and so raise what went wrong in making it."""
    for name in ("block_until_ready", "_single_device_array_to_np_array_did_copy"):
        patch(undo, array.ArrayImpl, name, hook)
    patch(undo, xla_client, "batched_block_until_ready", hook)


def parameters_of(traced: jax.stages.Traced) -> dict[str, Any]:
    return dict(traced._params)


def with_parameters(traced: jax.stages.Traced, changes: dict[str, Any]) -> Any:
    made = copy.copy(traced)
    made._params, made._lojax = traced._params | changes, None
    return made


def name_of(compiled: jax.stages.Compiled) -> str:
    return str(compiled._executable.unsafe_call.name)


# Compiling


def keeping_names() -> AbstractContextManager[object]:
    """With short tracebacks, which some set for the sake of the cache, XLA would get no names."""
    return config.include_full_tracebacks_in_locations(True)  # type: ignore[no-any-return]


def hook_compiler(undo: ExitStack, hook: Function) -> None:
    """`hook(module's name, devices, compile)`, where `compile(use_cache)` gives the executable."""

    def compile_module(original: Function, backend: Any, module: Any, *rest: Any) -> Any:
        *_, options, callbacks, devices, _ = rest

        def compile(use_cache: bool) -> Any:
            if use_cache:
                return original(backend, module, *rest)
            return compiler.backend_compile_and_load(backend, module, devices, options, callbacks)

        name = module.operation.attributes["sym_name"].value
        return hook(name, list(devices), compile)

    patch(undo, compiler, "compile_or_get_cached", compile_module)
