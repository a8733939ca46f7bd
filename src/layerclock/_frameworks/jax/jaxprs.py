"""What the equations of a jaxpr call, and what they are part of."""

from __future__ import annotations

import re
import weakref
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

from layerclock._frameworks.jax import private_jax
from layerclock._frameworks.jax.labels import Entered
from layerclock._model.records import Phase

# By primitive, the parameter with what it runs. XLA inlines the first kind.
CALLS = {
    **dict.fromkeys(("jit", "remat2", "checkpoint", "shard_map"), "jaxpr"),
    **dict.fromkeys(("closed_call", "custom_jvp_call", "custom_vjp_call"), "call_jaxpr"),
    "eval_jaxpr": "call_jaxpr",
}
LOOPS_AND_BRANCHES = {"scan": "jaxpr", "while": "body_jaxpr", "cond": "branches"}
PRODUCTS = {"dot_general", "conv_general_dilated", "ragged_dot_general"}

# An optimizer of Optax is a pair of closures that exist before `instrument`, so they cannot be
# hooked. But each op knows the files of the calls that made it.
_PHASE_OF_FILES: dict[Phase, re.Pattern[str]] = {
    "loss": re.compile(r"/optax/losses/"),
    "metrics": re.compile(r"/flax/nnx/training/metrics\.py|/clu/metrics\.py"),
    "optimizer": re.compile(
        r"/optax/(?!tree_utils/|tree/)|/equinox/_update\.py|/jax/example_libraries/optimizers\.py"
        r"|/flax/(nnx/training/optimizer|training/train_state)\.py"
    ),
}

_labels: weakref.WeakKeyDictionary[Any, frozenset[Entered]] = weakref.WeakKeyDictionary()


def callees(primitive: Any, parameters: dict[str, Any]) -> tuple[Any, ...]:
    key = CALLS.get(primitive.name) or LOOPS_AND_BRANCHES.get(primitive.name)
    found = parameters.get(key, ()) if key else ()
    return found if isinstance(found, tuple) else (found,)


def equations_in(jaxpr: Any) -> Iterator[Any]:
    for equation in private_jax.opened(jaxpr).eqns:
        yield equation
        for callee in callees(equation.primitive, equation.params):
            yield from equations_in(callee)


def labels_in(jaxpr: Any) -> frozenset[Entered]:
    if (found := _labels.get(jaxpr)) is None:
        labels: set[Entered] = set()
        for equation in private_jax.opened(jaxpr).eqns:
            names = equation.source_info.name_stack.stack
            labels.update(each for each in names if isinstance(each, Entered))
            labels.update(*map(labels_in, callees(equation.primitive, equation.params)))
        found = _labels[jaxpr] = frozenset(labels)
    return found


def labels_of_sums(jaxpr: Any) -> set[Entered]:
    """Those of the layers that only add, and through which a backward pass goes."""
    sums, others, has_backward = set[Entered](), set[Entered](), False
    for equation in equations_in(jaxpr):
        names = equation.source_info.name_stack.stack
        has_backward |= "transpose" in map(private_jax.transform_of, names)
        found = sums if equation.primitive.name == "add" else others
        found.update(each for each in names if isinstance(each, Entered))
    return {each for each in sums - others if has_backward and each.is_differentiated}


def name_stacks(equations: Sequence[Any]) -> list[tuple[Any, ...]]:
    """What JAX moves out of a scan loses the names around that. It gets those of the next op."""
    stacks = [each.source_info.name_stack.stack for each in equations]
    outermost = list(map(_outermost_label, stacks))
    firsts = {label: index for index, label in reversed(list(enumerate(outermost)))}
    following = len(stacks) - 1
    for index in reversed(range(following)):
        label = outermost[following]
        if label is not None and label not in stacks[index] and firsts[label] < index:
            stacks[index] = (*stacks[following], *stacks[index])
        else:
            following = index
    return stacks


def _outermost_label(names: Sequence[Any]) -> Entered | None:
    """None in a backward pass, since the same call may have several."""
    for element in names:
        if isinstance(element, Entered) or private_jax.transform_of(element) == "transpose":
            return element if isinstance(element, Entered) else None
    return None


def phase_of(equation: Any) -> Phase | None:
    return next(filter(None, map(_phase_of_file, private_jax.source_files(equation))), None)


@cache
def _phase_of_file(path: str) -> Phase | None:
    """Only the installed package counts, not a user's folder that has its name further up."""
    tail = "/" + "/".join(path.rpartition("-packages/")[2].split("/")[-4:])
    return next((phase for phase, files in _PHASE_OF_FILES.items() if files.search(tail)), None)
