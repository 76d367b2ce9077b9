"""Computes the arithmetic on weights once, such as a batch norm's scale from its variance.

TensorFlow would do so too, but only after the other passes, which need the results.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from aiotf._optimize.draft import Draft
from aiotf._optimize.nodes import Node
from aiotf._optimize.rules import require, rule
from aiotf._values.dtypes import DType

_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "AddV2": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "RealDiv": np.divide,
    "Maximum": np.maximum,
    "Neg": np.negative,
    "Square": np.square,
}
# TensorFlow's kernels approximate these. A batch norm over raw features would magnify a difference in the last bit.
_INEXACT = ("Sqrt", "Rsqrt", "Reciprocal")
_LAYOUT: dict[str, Callable[..., Any]] = {
    "Cast": lambda node, x: x.astype(np.float32),
    "Reshape": lambda node, x, shape: x.reshape(shape),
    "Transpose": lambda node, x, order: x.transpose(order),
    "ConcatV2": lambda node, *parts: np.concatenate(parts[:-1], parts[-1].item()),
    "ExpandDims": lambda node, x, axis: np.expand_dims(x, axis.item()),
    "Squeeze": lambda node, x: x.squeeze(tuple(node.attr("squeeze_dims")) or None),
}


@rule(*_ARITHMETIC, *_INEXACT, *_LAYOUT, any_type=True)
def fold_constants(draft: Draft, node: Node) -> None:
    if not all(operand.is_constant for operand in node.inputs):
        return
    operands = [value for operand in node.inputs if (value := operand.constant) is not None]
    require(len(operands) == len(node.inputs), "an operand has a type that is not read")
    require(not node.waits, "it waits for another node")
    require(node.output.shape is not None, "its shapes do not fit, which is for a run to report")
    if node.op == "Cast" or node.op not in _LAYOUT:
        require(node.output.dtype == DType.float32, "its result is not float32")
    if node.op in _LAYOUT:
        result = _LAYOUT[node.op](node, *operands)
    elif node.op in _INEXACT:
        result = draft.evaluate(node.op, *operands)
    else:
        require(np.broadcast(*operands).size <= max(x.size for x in operands), "it is larger than its operands")
        with np.errstate(all="ignore"):
            result = _ARITHMETIC[node.op](*operands)
    draft.replace(node.output, draft.constant(np.asarray(result)))
