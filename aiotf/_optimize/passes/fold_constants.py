"""Computes the arithmetic on weights once, such as a batch norm's scale from its variance.

TensorFlow would do so too, but only after the other passes, which need the results.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from aiotf._optimize.draft import Draft
from aiotf._optimize.nodes import Node
from aiotf._optimize.rules import require, rule
from aiotf._values.dtypes import Array, DType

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
    "StridedSlice": lambda node, x, *bounds: x[tuple(_slices(node, *bounds))],
    "Split": lambda node, axis, x: np.split(x, len(node.outputs), axis.item()),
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
    require(not any(node.attr(f"{mask}_mask") for mask in ("ellipsis", "new_axis", "shrink_axis")), "it moves axes")
    if node.op in _LAYOUT:
        result = _LAYOUT[node.op](node, *operands)
    elif node.op in _INEXACT:
        result = draft.evaluate(node.op, *operands)
    else:
        require(np.broadcast(*operands).size <= max(x.size for x in operands), "it is larger than its operands")
        with np.errstate(all="ignore"):
            result = _ARITHMETIC[node.op](*operands)
    for output, array in zip(node.outputs, result if node.op == "Split" else [result], strict=True):
        draft.replace(output, draft.constant(np.asarray(array)))


def _slices(node: Node, *bounds: Array) -> Iterator[slice]:
    for axis, (start, stop, step) in enumerate(zip(*bounds, strict=True)):
        from_first, to_last = (node.attr(mask) >> axis & 1 for mask in ("begin_mask", "end_mask"))
        yield slice(None if from_first else start, None if to_last else stop, step)
