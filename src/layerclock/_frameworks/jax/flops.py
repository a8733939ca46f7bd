"""The FLOPs of an equation of a jaxpr, as a textbook counts them."""

from __future__ import annotations

import math
import re
from functools import cache
from typing import Any

import jax

# Every primitive of `jax.lax` but these is a product, or works element by element or moves data.
_NO_FORMULA = {"fft", "custom_linear_solve", "ragged_dot", "ragged_dot_general"}
_ALSO_WITHOUT_PRODUCTS = re.compile(
    "add_any|name|zeros_like|one_minus_square|empty2?|get|swap|addupdate|.*_ref|freeze|reshard"
    "|(random|threefry|philox|debug|unvmap|psum|all_gather|reduce_scatter|p?vary|pbroadcast).*"
    "|(layout|mesh)_.*|nonbatchable|select_if_vmap|maybe_set|nondifferentiable_backward"
)


def flops_of(equation: Any, is_flipped: bool) -> int | None:
    """None if it may have some. `is_flipped` is whether its last operand has been reversed."""
    name = equation.primitive.name
    if name == "dot_general":
        (contracted, _), _ = equation.params["dimension_numbers"]
        depth = math.prod(equation.invars[0].aval.shape[axis] for axis in contracted)
        return int(2 * equation.outvars[0].aval.size * depth)
    if name == "conv_general_dilated":
        return _of_convolution(equation, is_flipped)
    return 0 if _has_no_products(name) else None


def _of_convolution(equation: Any, is_flipped: bool) -> int:
    """A gradient is a convolution over zeros that JAX puts between and around the elements.

    Those do not count, so each gradient has the FLOPs of the forward pass.
    """
    arrays, parameters = (*equation.invars, *equation.outvars), equation.params
    (_, _, *image), (_, channels, *kernel), (batch, filters, *result) = (
        [array.aval.shape[axis] for axis in order]
        for array, order in zip(arrays, parameters["dimension_numbers"], strict=True)
    )
    flops = 2 * batch * filters * channels
    axes = zip(image, kernel, result, parameters["lhs_dilation"], strict=True)
    for size, window, outputs, dilation in axes:
        if dilation > 1:
            flops *= size * min(window, outputs)
        else:
            flops *= window * (min(size, outputs) if is_flipped else outputs)
    return int(flops)


@cache
def _has_no_products(primitive: str) -> bool:
    names = {getattr(jax.lax, each).name for each in dir(jax.lax) if each.endswith("_p")}
    return primitive in names - _NO_FORMULA or bool(_ALSO_WITHOUT_PRODUCTS.fullmatch(primitive))
