"""Which inputs of which ops a check may go before.

TensorFlow's optimizer merges some ops into the one that follows, which changes how results are rounded. A check
between the two would prevent that, and so change the answer. So a check goes before the first op of such a pair.
"""

import re
from collections.abc import Callable
from typing import Any, TypeAlias

from aiotf._ops.registry import op_def
from aiotf._program.kinds import IDENTITIES
from aiotf._values.dtypes import DType

# The node that makes a tensor, if it is in the same function, looking through the given types of op.
Maker: TypeAlias = Callable[[str, frozenset[str]], Any]

# The optimizer merges these into a heavy op that follows.
LEADING = frozenset({"Pad", "PadV2", "MirrorPad", "Transpose", "ConjugateTranspose"})

# The ops in which a run spends most of its time, by how many of their first inputs have two dimensions or more.
_ON_TWO_MATRICES = re.compile(
    r"(_Fused|_MklNativeFused|Batch)?(Conv(2D|3D)?|DepthwiseConv2dNative|MatMul(V[23])?)|Matrix(Triangular)?Solve"
)
_ON_ONE_MATRIX = re.compile(
    r"Dilation2D|LSTMBlockCell|GRUBlockCell|Resize(Area|Bicubic|Bilinear)|ScaleAndTranslate|CropAndResize"
    r"|I?FFT[23]D|Cholesky|Qr|Svd|Lu|Eig|SelfAdjointEigV2|MatrixInverse"
)
_ON_SECOND_INPUT = re.compile(r"BlockLSTM(V2)?")
_ON_THIRD_INPUT = re.compile(r"(Conv[23]D|DepthwiseConv2dNative)Backprop(Input|Filter)(V2)?")
_DECODER = re.compile(r"Decode(AndCrop)?(Jpeg|Png|Gif|Bmp|Image)")
_HEAVY_KINDS = _ON_TWO_MATRICES, _ON_ONE_MATRIX, _ON_SECOND_INPUT, _ON_THIRD_INPUT, _DECODER
_HEAVY = re.compile("|".join(kind.pattern for kind in _HEAVY_KINDS) + "|Einsum")

CONVOLUTIONS = frozenset({"Conv2D", "Conv3D"})
_RESHAPING = IDENTITIES | {"Reshape", "ExpandDims", "Squeeze"}
_FRACTIONS = {DType.float16, DType.bfloat16, DType.float32, DType.float64, DType.complex64, DType.complex128}
# The optimizer infers shapes from the values of integer tensors, so those are checked only where they are operands.
_NUMBERS = _FRACTIONS | {DType.uint8, DType.int32, DType.int64}


def is_heavy(op: str) -> bool:
    return _HEAVY.fullmatch(op) is not None


def checkable_inputs(node: Any, maker: Maker) -> list[tuple[int, int]]:
    """The position and type of each input to check. It is a string, or has at least two dimensions."""
    op = node.op
    if _DECODER.fullmatch(op):
        return [(0, DType.string)]
    if op in LEADING:
        positions = [0] if _length_of_constant(maker(node.input[1], IDENTITIES)) >= 2 else []
    elif op == "Einsum":
        operands = node.attr["equation"].s.partition(b"->")[0].split(b",")
        positions = [position for position, labels in enumerate(operands) if len(labels.translate(None, b". ")) >= 2]
    elif _ON_SECOND_INPUT.fullmatch(op):
        positions = [1]
    elif _ON_THIRD_INPUT.fullmatch(op):
        positions = [2]
    else:
        positions = [0, 1] if _ON_TWO_MATRICES.fullmatch(op) else [0]
    typed = [(position, _dtype(node, position)) for position in positions if not _is_merged(node, position, maker)]
    return [(position, dtype) for position, dtype in typed if dtype in (_FRACTIONS if op in LEADING else _NUMBERS)]


def _dtype(node: Any, position: int) -> int:
    """The type of a node's input, or 0 in a function that leaves the type to its caller."""
    spec = op_def(node.op)
    arg = spec.inputs[0 if node.op == "Einsum" else position]
    if not arg.type_attr:
        return arg.dtype or 0
    value = node.attr[arg.type_attr] if arg.type_attr in node.attr else spec.attrs[arg.type_attr].default_value
    return int(value.type)


def _length_of_constant(node: Any) -> int:
    if node is None or node.op != "Const" or "value" not in node.attr:
        return 0
    return next((int(dim.size) for dim in node.attr["value"].tensor.tensor_shape.dim), 0)


def _is_merged(node: Any, position: int, maker: Maker) -> bool:
    """Whether the optimizer may merge the node with what comes before this input, other than a LEADING op."""

    def op_behind(text: str, through: frozenset[str]) -> str:
        return str(getattr(maker(text, through), "op", ""))

    text = node.input[position]
    # With oneDNN, a convolution between two transposes is one op.
    if node.op == "Transpose" and op_behind(text, IDENTITIES) in CONVOLUTIONS:
        return True
    # A constant factor before a convolution goes into its weights, if those are constant.
    if node.op != "Transpose" and node.op not in CONVOLUTIONS:
        return False
    return (
        op_behind(text, _RESHAPING) in ("Mul", "RealDiv")
        and any(op_behind(factor, IDENTITIES) == "Const" for factor in maker(text, _RESHAPING).input[:2])
        and op_behind(node.input[1], _RESHAPING) not in ("ReadVariableOp", "VariableV2")
    )
