"""The FLOPs of one of PyTorch's kernels.

`torch.utils.flop_counter` lacks the recurrent kernels and attention on the CPU, counts the weight
gradient of a grouped convolution once for each group, and takes what it does not know for 0.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import cache, partial
from math import prod
from typing import TypeAlias

from layerclock._frameworks.torch import private_torch
from layerclock._frameworks.torch.costs.op_log import Op, Operand

# It gives the multiply-adds, and an operand whose data type they have.
_Formula: TypeAlias = Callable[[Op], tuple[int, Operand]]

# The multiplication that a compiler has made of a product. Each result is a multiply-add.
ELEMENTWISE_PRODUCT = "layerclock::elementwise_product"
# Several ops without FLOPs. It reads its arguments and writes its results.
FUSED = "inductor::fused"
_DTYPES = {
    "Float": "float32",
    "Double": "float64",
    "Half": "float16",
    "Char": "int8",
    "Byte": "uint8",
    "Short": "int16",
    "Int": "int32",
    "Long": "int64",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
}
# Beside those that PyTorch tags as pointwise, which older releases do for few.
_NO_FLOPS = re.compile(
    r"""(c10d|_c10d_functional\w*|_dtensor|fsdp|profiler|prim|inductor)::\w+
    | prims::(?!fft|svd)\w+
    | torchvision::\w*(nms|roi_\w+)
    | aten::(\w*_)?(
        # activations and arithmetic
        [cgps]?elu|[pr]?relu6?|rrelu|silu|mish|glu|hard\w+|soft(max|plus|shrink)|sigmoid|threshold
        |add|sub|rsub|mul|div|floor_divide|lerp|addc(mul|div)|sqrt|neg|abs|complex|where|cross
        |i?[lr]shift|i?(and|or|xor)|isin|dropout|masked_scale|fused_[gl]\w+_cell
        |foreach|conj_physical|rad2deg|(?<=::)polar|fq_helper|quantized_tensor
        # reductions, scans, sorting and losses
        |(nan)?(sum|mean|median)|prod|a?(min|max)|a(rg)?(min|max)|aminmax|all|any|allclose|equal
        |std|var|norm|renorm|powsum|dist|trace|mode|logsumexp|cum(sum|prod|min|max)|logcumsumexp
        |(arg)?sort|topk|kthvalue|unique2?|nonzero|bincount|histc|histogram|bucketize|searchsorted
        |loss(2d)?|cross_entropy|segment_reduce
        # pooling, resampling and padding
        |(un)?pool[123]d|upsample|grid_sampler|pad([123]d)?|im2col|col2im|(un)?shuffle
        # copying and indexing
        |copy|clone|cat|stack|repeat|roll|flip|rot90|tri[lu]|diag|diagonal|unfold|slice|select
        |split|view|reshape|index|gather|scatter|take|put|embedding|fill|zero|set|resize|lift
        |detach|alias|pin_memory|padded|coalesced?|to_(dense|sparse|mkldnn)|coo_tensor
        |sparse_mask|(de)?quantize|rescale_qkv|flatten_weight|nested
        # new tensors
        |empty|zeros|ones|full|eye|a?range|linspace|logspace|scalar_tensor|window|r?fftfreq
        |rand(n|int|perm|om)?|bernoulli|normal|uniform|exponential|multinomial|poisson|binomial
        |gamma|dirichlet|cauchy|geometric|efficientzerotensor
        # queries
        |local_scalar_dense|is|has|assert|check|use|choice|nnz|dim[IV]?|record_stream
    )(_\w*)?""",
    re.VERBOSE,
)
_PRODUCT = re.compile(r"mm(_|$)|matmul|conv(?!ert)|attention|_linear(_|$)|::linear")


def of(op: Op) -> tuple[int, str] | None:
    """With the name of their data type. None if they are not known."""
    if not may_have_any(op):
        return 0, ""
    try:
        multiply_adds, operand = _FORMULAS[op.name.removeprefix("aten::").rstrip("_")](op)
    except (LookupError, TypeError):  # there is no formula, or an operand has no shape
        return None
    dtype = _DTYPES.get(operand.dtype, operand.dtype.lower())
    return multiply_adds * (8 if dtype.startswith("complex") else 2), dtype


def may_have_any(op: Op) -> bool:
    return _may_have_any(op.name, op.overload)


@cache
def _may_have_any(name: str, overload: str) -> bool:
    facts = private_torch.facts_of(name, overload)
    if name.startswith("aten::") and facts.is_pointwise_or_view:
        return False
    return bool(_PRODUCT.search(name)) or not _NO_FLOPS.fullmatch(name)


def _product(first: int, op: Op) -> tuple[int, Operand]:
    """Of vectors, matrices or batches of them, from the argument `first` on."""
    left, right = op.arguments[first : first + 2]
    return prod(left.shape) * (right.shape[-1] if len(right.shape) > 1 else 1), left


def _grouped_product(op: Op) -> tuple[int, Operand]:
    """Groups divide an axis of an operand that has two, as tokens are divided among experts."""
    left, right = op.arguments[:2]
    groups = left.shape[0] if len(left.shape) == len(right.shape) == 3 else 1
    return groups * prod(left.shape[-2:]) * right.shape[-1], left


def _outer_product(op: Op) -> tuple[int, Operand]:
    return prod(op.results[0].shape), op.results[0]


def _convolved(inputs: Operand, weight: Operand, outputs: Operand, is_transposed: bool) -> int:
    """Each weight is used once at each position. Its shape already allows for groups."""
    batch, _, *positions = (inputs if is_transposed else outputs).shape
    return int(prod(weight.shape) * batch * prod(positions))


def _convolution(op: Op) -> tuple[int, Operand]:
    inputs, weight = op.arguments[:2]
    is_transposed = op.name.endswith(("::convolution", "::_convolution")) and op.arguments[6]
    return _convolved(inputs, weight, op.results[0], is_transposed), inputs


def _convolution_backward(op: Op) -> tuple[int, Operand]:
    gradient, inputs, weight = op.arguments[:3]
    is_transposed, wanted = op.arguments[7], op.arguments[10]
    return _convolved(inputs, weight, gradient, is_transposed) * sum(wanted[:2]), inputs


def _attention(is_backward: bool, op: Op) -> tuple[int, Operand]:
    """As in textbooks, a causal mask saves nothing, and recomputed scores cost nothing."""
    query, key, value = op.arguments[is_backward : is_backward + 3]
    scores = prod(query.shape[:-1]) * key.shape[-2]
    return scores * (query.shape[-1] + value.shape[-1]) * (1 + is_backward), query


def _recurrent(inputs: Operand, weights: list[Operand]) -> int:
    """Each matrix is applied once to each token. The input may be packed."""
    matrices = (prod(each.shape) for each in weights if len(each.shape) == 2)
    return int(prod(inputs.shape[:-1]) * sum(matrices))


def _mkldnn_rnn(passes: int, op: Op) -> tuple[int, Operand]:
    return passes * _recurrent(op.arguments[0], op.arguments[1:3]), op.arguments[0]


def _cudnn_rnn(op: Op) -> tuple[int, Operand]:
    return _recurrent(*op.arguments[:2]), op.arguments[0]


def _cudnn_rnn_backward(op: Op) -> tuple[int, Operand]:
    """It always works out the input's gradient, and those of the weights only if wanted."""
    return _recurrent(*op.arguments[:2]) * (1 + op.arguments[-1][3]), op.arguments[0]


_ATTENTION = [
    f"_scaled_dot_product_{kernel}"
    for kernel in (
        "flash_attention",
        "flash_attention_for_cpu",
        "efficient_attention",
        "cudnn_attention",
    )
]
_FORMULAS: dict[str, _Formula] = {
    **dict.fromkeys(("mm", "bmm", "mv", "dot", "vdot"), partial(_product, 0)),
    **dict.fromkeys(("_int_mm", "_scaled_mm", "_scaled_mm_v2"), partial(_product, 0)),
    **dict.fromkeys(("addmm", "addbmm", "baddbmm", "addmv"), partial(_product, 1)),
    "_addmm_activation": partial(_product, 1),
    **dict.fromkeys(("_grouped_mm", "_scaled_grouped_mm"), _grouped_product),
    **dict.fromkeys(("addr", ELEMENTWISE_PRODUCT), _outer_product),
    **dict.fromkeys(("convolution", "_convolution", "mkldnn_convolution"), _convolution),
    **dict.fromkeys(("cudnn_convolution_relu", "cudnn_convolution_add_relu"), _convolution),
    "convolution_backward": _convolution_backward,
    **dict.fromkeys(_ATTENTION, partial(_attention, False)),
    **{f"{name}_backward": partial(_attention, True) for name in _ATTENTION},
    "mkldnn_rnn_layer": partial(_mkldnn_rnn, 1),
    "mkldnn_rnn_layer_backward": partial(_mkldnn_rnn, 2),
    "_cudnn_rnn": _cudnn_rnn,
    "_cudnn_rnn_backward": _cudnn_rnn_backward,
}
