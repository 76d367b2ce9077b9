"""Mixed precision: convolutions and matrix products run in bfloat16, and so does what TensorFlow fuses with them.

Sums over an axis, norms, softmax and every fetch stay in float32. TensorFlow's own rewriter for this is a setting of
a whole session, so it would also change the signatures that train, and the plain ones that this one is checked against.
"""

import numpy as np

from aiotf._optimize.draft import Draft
from aiotf._optimize.nodes import Node, Value
from aiotf._optimize.onednn import KERNELS
from aiotf._optimize.patterns import ELEMENTWISE
from aiotf._optimize.rules import require, rule
from aiotf._values.dtypes import Array, DType

_PRODUCTS = frozenset({"Conv2D", "DepthwiseConv2dNative", "MatMul", "BatchMatMulV2", *KERNELS.values()})
# These have the tensor as their first input, and then only sizes or axes.
_MOVING = frozenset({"Reshape", "Squeeze", "ExpandDims", "Transpose", "Pad", "MaxPool", "Shape", "EnsureShape"})


@rule(*_PRODUCTS, *_MOVING, *ELEMENTWISE, "ConcatV2")
def use_bfloat16(draft: Draft, node: Node) -> None:
    """Each node that is narrowed casts its result back, and the next one that is narrowed looks through that cast."""
    require(node.is_channels_last, "its channels come first")
    count = 1 if node.op in _MOVING else len(node.inputs) - (node.op == "ConcatV2")
    operands = node.inputs[:count]
    if node.op not in _PRODUCTS:
        computed = [operand for operand in operands if not operand.is_constant]
        require(computed, "its operands are constant")
        # Where a float32 tensor joins in, as a transformer's residual does, its precision is kept.
        require(all(map(_is_widened, computed)), "an operand is in float32")
    types = {"T": DType.bfloat16} | ({"TArgs": [DType.bfloat16] * (count - 2)} if "TArgs" in node.attrs else {})
    result = draft.like(node, *(_narrowed(draft, operand) for operand in operands), *node.inputs[count:], **types)
    draft.replace(node.output, result if node.op == "Shape" else draft.add("Cast", result, DstT=DType.float32))


def _is_widened(value: Value) -> bool:
    cast = value.producer
    return cast.op == "Cast" and cast.is_new and cast.inputs[0].dtype == DType.bfloat16


def _narrowed(draft: Draft, value: Value) -> Value:
    if _is_widened(value):
        return value.producer.inputs[0]
    if value.constant is not None:
        return draft.constant(_rounded_bits(value.constant), DType.bfloat16)
    casts = (user.output for user in value.users if user.op == "Cast" and user.is_new)
    return next((x for x in casts if x.dtype == DType.bfloat16), None) or draft.add("Cast", value, DstT=DType.bfloat16)


def _rounded_bits(value: Array) -> Array:
    """Each float32 rounded to the nearest bfloat16, as uint16. Importing ml_dtypes for this would stall the loop."""
    bits = value.ravel().view(np.uint32)
    rounded = ((bits + (0x7FFF + ((bits >> 16) & 1))) >> 16).astype(np.uint16)
    rounded[np.isnan(value.ravel())] = 0x7FC0
    return rounded.reshape(value.shape)
