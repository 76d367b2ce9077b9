"""Mixed precision: convolutions and matrix products run in bfloat16, and so does what TensorFlow fuses with them.

Sums over an axis, norms, softmax and every fetch stay in float32. TensorFlow's own rewriter for this is a setting of
a whole session, so it would also change the signatures that train, and the plain ones that this one is checked against.
"""

from typing import Any

import numpy as np

from aiotf._optimize.draft import FLOAT, Draft, is_channels_last, is_plain_float
from aiotf._optimize.passes.delay_reshapes import ELEMENTWISE
from aiotf._optimize.passes.onednn_kernels import KERNELS
from aiotf._values.dtypes import Array, DType

_BFLOAT16 = {"type": int(DType.bfloat16)}
_PRODUCTS = frozenset({"Conv2D", "DepthwiseConv2dNative", "MatMul", "BatchMatMulV2", *KERNELS.values()})
# These have the tensor as their first input, and then only sizes or axes.
_MOVING = frozenset({"Reshape", "Squeeze", "ExpandDims", "Transpose", "Pad", "MaxPool", "Shape"})


def use_bfloat16(draft: Draft) -> None:
    narrow: set[str] = set()
    casts: dict[str, str] = {}

    def converted(tensor: str) -> str:
        """The tensor in the type that it does not have."""
        if tensor not in casts:
            node, value = draft.producer(tensor), draft.value(tensor)
            if value is None:
                types = (_BFLOAT16, FLOAT) if tensor in narrow else (FLOAT, _BFLOAT16)
                casts[tensor] = draft.add_beside(node, "Cast", [tensor], SrcT=types[0], DstT=types[1])
            else:
                casts[tensor] = draft.add_beside(node, "Const", (), dtype=_BFLOAT16)
                draft.values[casts[tensor]] = _rounded_bits(value)
        return casts[tensor]

    nodes = list(draft.nodes.values())
    narrowed = {}
    for node in nodes:
        count = narrowed[node.name] = _operands_to_narrow(draft, node, narrow)
        if count:
            node.attr["T"].type = DType.bfloat16
            if "TArgs" in node.attr:
                node.attr["TArgs"].list.type[:] = [DType.bfloat16] * (count - 2)
            if node.op != "Shape":
                narrow.add(node.name)
    # A second sweep, since in a TF1 loop a consumer may come before its input.
    for node in nodes:
        for position, operand in enumerate(node.input):
            if (operand in narrow) != (position < narrowed[node.name]):
                node.input[position] = converted(operand)
    draft.prune()


def _operands_to_narrow(draft: Draft, node: Any, narrow: set[str]) -> int:
    """How many of the node's first inputs should be bfloat16. With none, it stays as it is."""
    if not is_plain_float(node) or not is_channels_last(node):
        return 0
    if node.op in _PRODUCTS:
        return len(node.input)
    if node.op in _MOVING:
        return int(node.input[0] in narrow)
    if node.op in ELEMENTWISE or node.op == "ConcatV2":
        operands = node.input[:-1] if node.op == "ConcatV2" else node.input
        # Where a float32 tensor joins in, as a transformer's residual does, its precision is kept.
        computed = [operand for operand in operands if not draft.is_constant(operand)]
        if computed and narrow.issuperset(computed):
            return len(operands)
    return 0


def _rounded_bits(value: Array) -> Array:
    """Each float32 rounded to the nearest bfloat16, as uint16. Importing ml_dtypes for this would stall the loop."""
    bits = value.ravel().view(np.uint32)
    rounded = ((bits + (0x7FFF + ((bits >> 16) & 1))) >> 16).astype(np.uint16)
    rounded[np.isnan(value.ravel())] = 0x7FC0
    return rounded.reshape(value.shape)
