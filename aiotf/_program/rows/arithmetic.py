"""The rules for ops that compute: element by element, along some axes, or as products."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import cast

from aiotf._program.rows.facts import CLEAN, Fact, Note, Padded, Positions, Rows, Size, Sizes, Taints, lie_alike
from aiotf._program.rows.op import Op, Unclear, rule, sizes_of
from aiotf._program.rows.sizes import INTEGERS, calculate, shape_taints
from aiotf._values.dtypes import DType


@rule("Identity Snapshot StopGradient PreventGradient EnsureShape CheckNumerics DeepCopy GuaranteeConst")
@rule("ReadVariableOp RefIdentity Exit RefExit NextIteration RefNextIteration Print")
def _identity(op: Op) -> Fact:
    for index in range(len(op.inputs)):
        op.take(index, CLEAN)
    return op.inputs[0]


@rule("PlaceholderWithDefault")
def _default(op: Op) -> Fact:
    return op.take(0)


@rule("VarHandleOp VariableV2 Variable")
def _variable(op: Op) -> Fact:
    return Fact(sizes_of(op.node.attr["shape"].shape))


@rule("ZerosLike OnesLike")
def _filled_alike(op: Op) -> Fact:
    shape = op.take(0, shape_taints(op.inputs[0])).shape
    return Fact(shape, fill=float(op.type == "OnesLike"), note=Note.UNIFORM)


def broadcast(op: Op, shapes: Sequence[Sizes]) -> Sizes:
    return tuple(_aligned(op, sizes) for sizes in zip_longest(*map(reversed, shapes), fillvalue=1))[::-1]


def _aligned(op: Op, sizes: Sequence[Size]) -> Size:
    """The size of an axis on which these meet."""
    longer = [size for size in sizes if size != 1]
    rows = [size for size in longer if isinstance(size, Rows)]
    if rows:
        if any(isinstance(size, int) for size in longer) or (len(set(rows)) > 1 and any(size.pooled for size in rows)):
            op.mix()  # each row meets whichever element lies in its place
        elif not all(lie_alike(rows[0], size) for size in longer if not isinstance(size, Padded)):
            op.doubt()
    padded = [size for size in longer if isinstance(size, Padded)]
    if padded and len(set(longer)) > 1:
        op.combine(padded)
    if rows:
        return next((size for size in rows if size.each), rows[0])
    return next((size for size in (*padded, *longer) if size is not None), None if longer else 1)


@rule("""
    Abs Acos Acosh Add AddN AddV2 Angle ApproximateEqual AsString Asin Asinh Atan Atan2 Atanh BesselI0e BesselI1e
    Betainc BitwiseAnd BitwiseOr BitwiseXor Bucketize Cast Ceil ClipByValue Complex ComplexAbs Conj Cos Cosh
    DecodeBase64 Digamma Div DivNoNan Elu EncodeBase64 Equal Erf Erfc Erfinv Exp Expm1 FakeQuantWithMinMaxArgs Floor
    FloorDiv FloorMod FakeQuantWithMinMaxVars FakeQuantWithMinMaxVarsPerChannel Greater GreaterEqual Igamma Igammac Imag
    Inv Invert IsFinite IsInf IsNan LeakyRelu LeftShift Less LessEqual Lgamma Log Log1p LogicalAnd LogicalNot LogicalOr
    Maximum Minimum Mod Mul MulNoNan Ndtri Neg NextAfter NotEqual Polygamma PopulationCount Pow Real RealDiv Reciprocal
    RegexFullMatch RegexReplace Relu Relu6 RightShift Rint Round Rsqrt Select SelectV2 Selu Sigmoid Sign Sin Sinh
    Softplus Softsign Sqrt Square SquaredDifference StaticRegexFullMatch StaticRegexReplace StringJoin StringLength
    StringLower StringStrip StringToHashBucket StringToHashBucketFast StringToHashBucketStrong StringToNumber
    StringUpper Sub Substr Tan Tanh TruncateDiv TruncateMod UnicodeScript UnicodeTranscode Xdivy Xlog1py Xlogy Zeta
    BiasAdd BiasAddV1
""")
def _element_wise(op: Op) -> Fact:
    if (special := _of_bookkeeping(op)) is not None:
        return special
    shapes = [fact.shape for fact in op.inputs if fact.shape is not None]
    if len(shapes) < len(op.inputs):
        if not any(fact.follows_the_batch for fact in op.inputs):
            return Fact()
        if any(fact.shape is None and (fact.taints.mixed or fact.taints.uneven) for fact in op.inputs):
            return Fact()
        op.doubt()
    elif op.type == "Select":  # its condition goes by the first axis
        shapes[0] += (1,) * (len(shapes[1]) - len(shapes[0]))
    elif op.attr("data_format", "s") == b"NCHW":
        shapes[1] += (1,) * (len(shapes[0]) - 2)
    shape = broadcast(op, shapes)
    if op.type == "Mul" and any(fact.value == (0,) for fact in op.inputs):  # only an infinity or a NaN gets through
        for index, fact in enumerate(op.inputs):
            op.take(index, shape_taints(fact) | Taints(doubt=op.label if fact.taints.mixed else ""))
    is_condition = op.type.startswith(("Select", "Logical")) or op.attr("SrcT", "type") == DType.bool
    if is_condition and op.inputs[0].row_axis is not None:
        op.added |= Taints(is_gated=True)
    if op.type == "Maximum" and shape == ():
        bounds = [fact.value for fact in op.inputs if fact.value and fact.value != (None,) and not fact.taints.mixed]
        return Fact((), note=Note.AT_LEAST, detail=bounds[0]) if bounds else Fact(())
    return Fact(shape, fill=_fill(op) if sum(isinstance(size, Padded) for size in shape) == 1 else None)


def _of_bookkeeping(op: Op) -> Fact | None:
    """The element-wise ops on integers whose results depend on less than their inputs do.

    Ragged tensors and `tf.math.bincount` work out their sizes with these.
    """
    first, last = op.inputs[0], op.inputs[-1]
    if op.type == "Cast" and op.attr("DstT", "type") in INTEGERS and op.attr("SrcT", "type") in INTEGERS:
        return op.take(0)
    if (shifted := _shifted(op)) is not None:
        return shifted
    if op.type == "Minimum":  # min(n, max(n, anything)) is n
        for bound, other in (0, 1), (1, 0):
            if op.inputs[other].note is Note.AT_LEAST and op.inputs[other].detail == op.inputs[bound].value:
                op.take(other, CLEAN)
                return op.take(bound)
    if (
        op.type == "Sub"
        and first.positions
        and last.positions
        and first.positions.target == last.positions.target
        and (first.positions.kind, last.positions.kind) == ("ends", "starts")
    ):
        return Fact(op.take(0).shape, note=Note.COUNTS, detail=first.positions.target).tainted(op.take(1).taints)
    return None


def _shifted(op: Op) -> Fact | None:
    """Indices of rows and a scalar, as in `range(n) - 1` and then `maximum(that, 0)`."""
    found = [(index, fact.positions) for index, fact in enumerate(op.inputs) if fact.positions]
    if len(op.inputs) != 2 or len(found) != 1:
        return None
    ((index, positions),) = found
    own, other = op.inputs[index], op.inputs[1 - index]
    is_sum = op.type in ("Add", "AddV2", "Sub")
    if other.shape != () or positions.column is not None:
        return None
    if (op.type, other.value) in (("Mul", (1,)), ("Add", (0,)), ("AddV2", (0,))):
        return op.take(index)
    starts_shift = (
        is_sum and positions.kind == "indices" and (other.value not in (None, (None,), (0,)) or other.taints.placed)
    )
    if starts_shift or (positions.kind == "shifted" and op.type in ("FloorMod", "Maximum", "Minimum")):
        return Fact(own.shape, positions=replace(positions, kind="shifted"))
    return None


def _fill(op: Op) -> float | None:
    """What the op makes of the padding."""
    fills = [
        x.fill
        if any(isinstance(size, Padded) for size in x.shape or ())
        else x.value[0]
        if x.value and len(x.value) == 1
        else None
        for x in op.inputs
    ]
    if op.type == "Mul" and 0 in fills:
        return 0
    fill = calculate(op, *fills) if all(isinstance(fill, int | float | None) for fill in fills) else None
    return fill if isinstance(fill, int | float) else None


@rule("LookupTableFind LookupTableFindV2")
def _look_up(op: Op) -> Fact:
    op.combine(op.inputs[2].shape or ())
    return Fact(op.shape(1) + (op.inputs[2].shape or ()))


@rule("Sum Mean Prod Max Min All Any EuclideanNorm ArgMax ArgMin ReduceJoin")
def _reduce(op: Op) -> Fact:
    fact = op.inputs[0]
    if (
        fact.shape is None
        and fact.taints.doubt
        and not (fact.taints.is_one_row or fact.taints.placed or fact.taints.uneven)
    ):
        shapes = op.node.attr["_output_shapes"].list.shape if "_output_shapes" in op.node.attr else ()
        if [sizes_of(shape) for shape in shapes] == [()]:  # wherever the rows were, they are now one number
            op.mix()
            return Fact(())
    shape = op.shape(0)
    if (
        op.type == "Max" and fact.note is Note.COUNTS
    ):  # ragged ops pad to the longest row, and take the padding off again
        return Fact((), taints=Taints(uneven=op.label, doubt=op.label))
    axes = op.axes(1, len(shape))
    ignores_padding = fact.fill == {"Sum": 0, "Any": 0, "Prod": 1, "All": 1}.get(op.type, "")
    op.combine(shape[axis] for axis in axes if shape and not (ignores_padding and isinstance(shape[axis], Padded)))
    keeps = op.attr("keep_dims", "b")
    return Fact(tuple(1 if axis in axes else size for axis, size in enumerate(shape) if keeps or axis not in axes))


@rule("Cumsum Cumprod CumulativeLogsumexp ReverseV2 Roll")
def _along_axes(op: Op) -> Fact:
    fact, shape = op.inputs[0], op.shape(0)
    axes = op.axes(-1, len(shape))
    is_plain_sum = op.type == "Cumsum" and not (op.attr("reverse", "b") or op.attr("exclusive", "b"))
    if is_plain_sum and op.attr("T", "type") in INTEGERS and len(shape) == 1 and isinstance(shape[0], Rows):
        target = fact.detail if fact.note is Note.COUNTS else op.ragged_axis()
        return Fact(shape, positions=Positions("ends", target, op.label))
    op.combine(shape[axis] for axis in axes)
    return Fact(shape)


# Op -> how many of its input's last axes it works on, and how many stand for them in each output.
_ON_LAST_AXES = {
    **dict.fromkeys(("Softmax", "LogSoftmax", "LRN", "FFT", "IFFT", "HSVToRGB", "RGBToHSV"), (1, 1)),
    **dict.fromkeys(("TopK", "TopKV2", "RFFT", "IRFFT"), (1, 1)),
    **dict.fromkeys(("FFT2D", "IFFT2D", "RFFT2D", "IRFFT2D", "Cholesky", "MatrixInverse", "MatrixBandPart"), (2, 2)),
    **dict.fromkeys(("MatrixDiagPart", "MatrixDiagPartV2", "MatrixDiagPartV3"), (2, 1)),
    **dict.fromkeys(("MatrixDeterminant", "LogMatrixDeterminant"), (2, 0)),
    **dict.fromkeys(("AdjustContrastv2", "AdjustHue", "AdjustSaturation"), (3, 3)),
    **dict.fromkeys(("DecodeRaw", "DecodePaddedRaw"), (0, 1)),
    **dict.fromkeys(("MatrixDiag", "MatrixDiagV2", "MatrixDiagV3"), (1, 2)),
    "NthElement": (1, 0),
}
_KEEPING_SIZES = re.compile("(Log)?Softmax|LRN|I?FFT(2D)?|Adjust.*|MatrixBandPart")


@rule(" ".join(_ON_LAST_AXES))
def _on_last_axes(op: Op) -> Fact:
    if (
        op.type.startswith("MatrixDiagPart")
        and op.inputs[0].note is Note.PAIRS
        and all(x.value == (0,) for x in op.inputs[1:2])
    ):
        return cast(Fact, op.take(0, CLEAN).detail)
    shape, (taken, given) = op.shape(0), _ON_LAST_AXES[op.type]
    kept = len(shape) - taken
    op.combine(shape[kept:])
    if op.added.mixed:
        return Fact()
    _require_shared(op, 1)
    return Fact(shape if _KEEPING_SIZES.fullmatch(op.type) else shape[:kept] + (None,) * given)


@rule("""
    Conv2D Conv3D Conv DepthwiseConv2dNative Dilation2D AvgPool AvgPool3D MaxPool MaxPoolV2 MaxPool3D DepthToSpace
    SpaceToDepth ResizeArea ResizeBicubic ResizeBilinear ResizeNearestNeighbor ScaleAndTranslate ExtractImagePatches
""")
def _on_each_image(op: Op) -> Fact:
    first, *rest = op.shape(0)
    if op.type.startswith("Conv") and len(rest) + 1 != len(op.shape(1)):
        raise Unclear  # it has several leading axes
    _require_shared(op, 1)
    is_channels_last = op.attr("data_format", "s", b"C").endswith(b"C")
    if (
        op.type == "Conv2D"
        and is_channels_last
        and op.shape(1)[:2] == (1, 1)
        and set(op.node.attr["strides"].list.i) == {1}
        and not any(op.node.attr["explicit_paddings"].list.i)
    ):
        op.combine(rest[-1:])  # it is a product for each pixel
        return Fact((first, *rest[:-1], op.shape(1)[-1]))
    op.combine(rest)
    channels = op.shape(1)[-1] if op.type in ("Conv2D", "Conv3D") and is_channels_last else None
    return Fact((first, *[None] * (len(rest) - 1), channels))


@rule("Conv2DBackpropInput Conv3DBackpropInputV2 DepthwiseConv2dNativeBackpropInput")
def _transposed_convolution(op: Op) -> Fact:
    first, *rest = op.shape(2)
    op.combine([*rest, *op.shape(1), *op.sizes(0)[1:]])
    return Fact((first, *[None] * len(rest)))


@rule(
    "UpperBound LowerBound SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits InTopKV2 ReverseSequence"
)
def _on_each_row_of_two(op: Op) -> list[Fact]:
    first, second = op.shape(0), op.shape(1)
    axis = op.attr("batch_dim", "i") % len(first)
    op.combine([*first[:axis], *first[axis + 1 :], *(() if "Bound" in op.type else second[1:])])
    rows = _aligned(op, [first[axis], second[0]])
    if op.type == "ReverseSequence":
        return [Fact((*first[:axis], rows, *first[axis + 1 :]))]
    return [Fact((rows, second[1]))] if "Bound" in op.type else [Fact((rows,)), Fact((rows, first[1]))]


@rule("MatrixSolve MatrixTriangularSolve")
def _solve(op: Op) -> Fact:
    matrices, sides = op.shape(0), op.shape(1)
    op.combine([*matrices[-2:], sides[-2]])
    return Fact(broadcast(op, [matrices[:-2], sides[:-2]]) + sides[-2:])


@rule("QuantizeAndDequantizeV2 QuantizeAndDequantizeV3 QuantizeAndDequantizeV4")
def _quantize(op: Op) -> Fact:
    shape, axis = op.shape(0), op.attr("axis", "i", -1)
    if not op.attr("range_given", "b", op.type.endswith("3")):  # it finds the range itself
        op.combine(size for at, size in enumerate(shape) if at != axis)
    return Fact(shape)


def _require_shared(op: Op, start: int) -> None:
    """For the inputs from `start` on, which are weights or sizes."""
    for fact in op.inputs[start:]:
        taints = fact.taints_as_data(op.label)
        if taints.mixed or taints.placed:
            raise Unclear
        op.combine(fact.shape or ())


@rule("FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3")
def _batch_norm(op: Op) -> list[Fact]:
    shape = op.shape(0)
    channels = 1 if op.attr("data_format", "s", b"").startswith(b"NC") else len(shape) - 1
    _aligned(op, [shape[channels], *op.shape(1), *op.shape(2)])
    if op.attr("is_training", "b", True):
        op.combine(shape[:channels] + shape[channels + 1 :])
    return [Fact(shape), Fact((shape[channels],))]


@rule("MatMul BatchMatMul BatchMatMulV2 BatchMatMulV3")
def _matrix_product(op: Op) -> Fact:
    (*left, height, inner), (*right, other_inner, width) = op.shape(0), op.shape(1)
    if op.attr("transpose_a", "b") or op.attr("adj_x", "b"):
        height, inner = inner, height
    if op.attr("transpose_b", "b") or op.attr("adj_y", "b"):
        other_inner, width = width, other_inner
    op.combine([inner, other_inner])
    return Fact((*broadcast(op, [tuple(left), tuple(right)]), height, width))


@rule("Einsum XlaEinsum")
def _einsum(op: Op) -> Fact:
    operands, _, result = op.attr("equation", "s").decode().replace(" ", "").replace("...", ".").partition("->")
    sizes: dict[str, list[Size]] = {}
    dotted: list[Sizes] = []
    for index, labels in enumerate(operands.split(",")):
        shape, (before, _, after) = op.shape(index), labels.partition(".")
        end = len(shape) - len(after)
        dotted.append(shape[len(before) : end])
        for label, size in zip(before + after, shape[: len(before)] + shape[end:], strict=True):
            sizes.setdefault(label, []).append(size)
    kept = {label: (_aligned(op, found),) for label, found in sizes.items()} | {".": broadcast(op, dotted)}
    op.combine(size for label, found in kept.items() if label not in result for size in found)
    return Fact(tuple(size for label in result for size in kept[label]))


@rule("RandomUniform RandomUniformInt RandomStandardNormal TruncatedNormal")
@rule("StatelessRandomUniformV2 StatelessRandomUniformIntV2 StatelessRandomNormalV2 StatelessTruncatedNormalV2")
def _random(op: Op) -> Fact:
    fact = Fact(tuple(op.sizes(0)))
    if op.type.startswith("Stateless") and fact.follows_the_batch:
        op.doubt()  # with a fixed seed, a row's numbers depend on its place
    return fact


@rule("Multinomial")
def _sample(op: Op) -> Fact:
    rows, classes = op.shape(0)
    op.combine([classes])
    return Fact((rows, *op.sizes(1)))
