"""The FLOPs of TensorFlow's products and convolutions, and the ops that are known to have none.

TensorFlow's own statistics have no formula for `Einsum`, `Conv3D`'s gradients or cuDNN's RNNs, and
count elementwise ops.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, TypeAlias

from layerclock._frameworks.tensorflow.costs.operands import Operand, Sizes

Attrs: TypeAlias = Mapping[str, Any]
_Formula: TypeAlias = "Callable[[_Shapes, _Shapes, Attrs], int]"  # of the inputs, then the outputs

# Their result is their first input's memory.
VIEWS = frozenset(
    {"Bitcast", "EnsureShape", "ExpandDims", "Reshape", "Squeeze"}
    | {"Identity", "PlaceholderWithDefault", "PreventGradient", "Snapshot", "StopGradient"}
)
SHAPE_QUERIES = frozenset({"Rank", "Shape", "ShapeN", "Size", "VariableShape"})
FILLS = frozenset({"OnesLike", "ZerosLike"})  # they read only their input's shape
GATHERS = frozenset(
    {"Gather", "GatherNd", "GatherV2", "ResourceGather", "ResourceGatherNd"}
    | {"Slice", "StridedSlice", "XlaDynamicSlice"}
)

_WITHOUT_FLOPS = (
    # Elementwise
    "Abs|A?(Cos|Sin|Tan)h?|Acosh?|Asinh?|Atan[2h]?|Add|AddN|AccumulateN|Angle|ApproximateEqual"
    "|Bessel..e?|Betainc|BiasAdd|Bitwise.*|Bucketize|Cast|Ceil|CheckNumerics|ClipByValue"
    "|Complex(Abs)?|Conj|Digamma|Div(NoNan)?|Elu|Erf(c|inv)?|Exp|Expm1|Floor(Div|Mod)?|Gelu"
    "|(Greater|Less)(Equal)?|Igammac?|Imag|Inv|Invert|Is(Finite|Inf|Nan)|LeakyRelu|Lgamma|Log(1p)?"
    "|(Left|Right)Shift|Logical.*|Maximum|Minimum|Mod|Mul(NoNan)?|Ndtri|Neg|NextAfter|(Not)?Equal"
    "|Polygamma|Pow|Real(Div)?|Reciprocal|Relu6?|Rint|Round|Rsqrt|Select|Selu|Sigmoid|Sign"
    "|Soft(plus|sign)|Sqrt|Square|SquaredDifference|Sub|Truncate(Div|Mod)|Xdivy|Xlog1py|Xlogy|Zeta"
    "|Cross|FakeQuant.*|Quantize(AndDequantize)?|Dequantize"
    # Reductions, sorting, pooling and normalisation
    "|All|Any|Arg(Max|Min)|Cum(prod|sum|ulativeLogsumexp)|EuclideanNorm|L2Loss|Max|Mean|Min|Prod"
    "|Sum|(Sparse|Unsorted)?Segment.*|(Dense|Sparse|Ragged)?Bincount|(Approx|In)?TopK|NthElement"
    "|(Lower|Upper)Bound|Unique(WithCounts)?|ListDiff|HistogramFixedWidth|XlaVariadicSort"
    "|(Fractional)?(Avg|Max)Pool.*|Dilation2D.*|FusedBatchNorm|LRN|(Log)?Softmax|CTCLoss"
    "|(Sparse)?SoftmaxCrossEntropyWithLogits|NonMaxSuppression"
    # Copying and indexing
    "|BatchToSpace(ND)?|SpaceTo(Batch|BatchND|Depth)|DepthToSpace|Broadcast(To|Args|GradientArgs)"
    "|Concat(Offset)?|(Conjugate)?Transpose|DeepCopy|(Matrix)?(Set)?Diag(Part)?|MatrixBandPart"
    "|(Parallel)?DynamicStitch|DynamicPartition|Empty|Extract.*Patches|Fill|InvertPermutation"
    "|Inplace.*|LinSpace|(Mirror)?Pad|OneHot|Pack|Range|Reverse(Sequence)?|Roll|ScatterNd.*"
    "|SplitV?|Tensor(Scatter.*|StridedSliceUpdate|List.*|Array.*)|Tile|Unpack|UnravelIndex|Where"
    "|DataFormat.*|XlaDynamicUpdateSlice|XlaOptimizationBarrier|XlaSharding|Ragged.*"
    "|Sparse(ToDense|Add|Concat|FillEmptyRows|Reorder|Reshape|Slice|Reduce.*|DenseCwise.*)"
    "|SparseTensorDenseAdd|CudnnRNN(CanonicalToParams|ParamsToCanonical|ParamsSize)"
    # Images, text and random numbers
    "|Resize.*|CropAndResize.*|ScaleAndTranslate|ImageProjectiveTransform|Adjust.*|HSVToRGB"
    "|RGBToHSV|Decode.*|AsString|(Static)?Regex.*|String.*|Substr|Unicode.*|ReduceJoin|LookupTable.*"
    "|(Stateless|Stateful)?(Random.*|Multinomial|.*Normal|Shuffle|Uniform.*)|Rng.*"
    # State and input
    "|Assign.*VariableOp|Resource(Scatter.*|(Sparse)?Apply.*|StridedSliceAssign)|VarIsInitializedOp"
    "|Assert|Print|Timestamp|Write.*Summary|.*Iterator.*|.*Dataset|Optional.*|Collective.*|Nccl.*"
)
_ANY_WITHOUT_FLOPS = re.compile(
    f"({'|'.join([_WITHOUT_FLOPS, *VIEWS, *SHAPE_QUERIES, *FILLS, *GATHERS])})(Grad)*(V\\d)?(Grad)?"
)
_GATES = {"lstm": 4, "gru": 3}


@cache
def has_no_flops(op: str) -> bool:
    return bool(_ANY_WITHOUT_FLOPS.fullmatch(op))


def has_formula(op: str) -> bool:
    return _unversioned(op) in _FORMULAS


@cache
def _unversioned(op: str) -> str:
    return re.sub(r"V\d$", "", op)


def flops_of(
    op: str, inputs: Sequence[Operand], outputs: Sequence[Operand], attrs: Attrs
) -> int | None:
    """None if the op has no formula, or a shape that the formula needs is not known."""
    if formula := _FORMULAS.get(_unversioned(op)):
        try:
            return formula(_Shapes(inputs), _Shapes(outputs), attrs)
        except _UnknownShapeError:
            return None
    return 0 if has_no_flops(op) else None


class _UnknownShapeError(Exception):
    pass


class _Shapes:
    def __init__(self, operands: Sequence[Operand]) -> None:
        self._operands = operands

    def __getitem__(self, index: int) -> Sizes:
        if (shape := self._operands[index].shape) is None:
            raise _UnknownShapeError
        return shape

    def __len__(self) -> int:
        return len(self._operands)


def _product(inputs: _Shapes, outputs: _Shapes, attrs: Attrs) -> int:
    is_transposed = attrs.get("transpose_a") or attrs.get("adj_x")
    return 2 * math.prod(outputs[0]) * inputs[0][-2 if is_transposed else -1]


def _sparse_product(inputs: _Shapes, outputs: _Shapes, _: Attrs) -> int:
    return 2 * inputs[1][0] * outputs[0][-1]


def _einsum(inputs: _Shapes, outputs: _Shapes, attrs: Attrs) -> int:
    """An axis that only one side has is summed before the product."""
    if len(inputs) == 1:
        return 0
    left, right, result = re.split(",|->", _text(attrs["equation"]))
    before, _, after = left.partition("...")
    sizes = dict(zip(before, inputs[0], strict=False))
    sizes |= zip(after[::-1], inputs[0][::-1], strict=False)
    contracted = (size for axis, size in sizes.items() if axis in right and axis not in result)
    return 2 * math.prod(outputs[0]) * math.prod(contracted)


def _convolution(filter_axes: int) -> dict[str, _Formula]:
    """By the end of the op's name. The last `filter_axes` of a filter make the output's channels.

    A grouped filter has only its group's input channels, so it needs no case of its own.
    """

    def flops(result: Sizes, kernel: Sizes) -> int:
        return 2 * math.prod(result) * math.prod(kernel[:-filter_axes])

    return {
        "": lambda inputs, outputs, _: flops(outputs[0], inputs[1]),
        "BackpropInput": lambda inputs, outputs, _: flops(inputs[2], inputs[1]),
        "BackpropFilter": lambda inputs, outputs, _: flops(inputs[2], outputs[0]),
    }


def _cudnn_rnn(inputs: _Shapes, _: _Shapes, attrs: Attrs) -> int:
    (*steps_and_batch, width), (*states, units) = inputs[0], inputs[1]
    directions = 2 if _text(attrs.get("direction")) == "bidirectional" else 1
    layers = states[1 if attrs.get("time_major") is False else 0] // directions
    reads = width + units + (layers - 1) * (directions + 1) * units
    gates = _GATES.get(_text(attrs.get("rnn_mode") or "lstm"), 1)
    return 2 * math.prod(steps_and_batch) * directions * gates * units * reads


def _text(value: str | bytes | None) -> str:
    return value.decode() if isinstance(value, bytes) else value or ""


_FORMULAS: dict[str, _Formula] = {
    **dict.fromkeys(("MatMul", "BatchMatMul", "SparseMatMul"), _product),
    "SparseTensorDenseMatMul": _sparse_product,
    "Einsum": _einsum,
    **{
        name + ending: formula
        for name, axes in {"Conv": 1, "Conv2D": 1, "Conv3D": 1, "DepthwiseConv2dNative": 2}.items()
        for ending, formula in _convolution(axes).items()
    },
    "CudnnRNN": _cudnn_rnn,
    "CudnnRNNBackprop": lambda *arguments: 2 * _cudnn_rnn(*arguments),
}
