"""The rules for ops that compute along some axes: reductions, scans, convolutions and products."""

import re
from typing import cast

from aiotf._program.rows.element_wise import aligned, broadcast
from aiotf._program.rows.facts import CLEAN, Fact, Note, Padded, Positions, Rows, Size, Sizes, Taints
from aiotf._program.rows.op import Op, Unclear, rule
from aiotf._program.rows.sizes import INTEGERS


@rule("Sum Mean Prod Max Min All Any EuclideanNorm ArgMax ArgMin ReduceJoin")
def _reduce(op: Op) -> Fact:
    fact = op.inputs[0]
    taints = fact.taints
    has_lost_rows = fact.shape is None and taints.doubt and not (taints.is_one_row or taints.placed or taints.uneven)
    if has_lost_rows and op.static_shapes() == [()]:  # wherever they were, they are now one number
        op.mix()
        return Fact(())
    # Ragged ops pad to the longest row, and then take the padding off again.
    if op.type == "Max" and fact.note is Note.COUNTS:
        return Fact((), taints=Taints(uneven=op.label, doubt=op.label))
    shape = op.shape(0)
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
    if op.type == "TopKV2":
        return Fact((*shape[:kept], *op.sizes(1)))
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
    rows = aligned(op, [first[axis], second[0]])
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
    aligned(op, [shape[channels], *op.shape(1), *op.shape(2)])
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
    kept = {label: (aligned(op, found),) for label, found in sizes.items()} | {".": broadcast(op, dotted)}
    op.combine(size for label, found in kept.items() if label not in result for size in found)
    return Fact(tuple(size for label in result for size in kept[label]))


@rule("RandomUniform RandomUniformInt RandomStandardNormal TruncatedNormal")
@rule("StatelessRandomUniformV2 StatelessRandomUniformIntV2 StatelessRandomNormalV2 StatelessTruncatedNormalV2")
def _random(op: Op) -> Fact:
    fact = Fact(tuple(op.sizes(0)))
    if op.type.startswith("Stateless") and fact.follows_the_batch:
        op.doubt()  # with a fixed seed, a row's numbers depend on its place
    return fact


@rule("RandomShuffle StatelessShuffle")
def _shuffle(op: Op) -> Fact:
    op.combine(op.shape(0)[:1])
    return Fact(op.shape(0))


@rule("Multinomial")
def _sample(op: Op) -> Fact:
    rows, classes = op.shape(0)
    op.combine([classes])
    return Fact((rows, *op.sizes(1)))
