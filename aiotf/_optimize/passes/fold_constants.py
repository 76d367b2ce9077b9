"""Computes the arithmetic on weights once, such as a batch norm's scale from its variance.

TensorFlow would do so too, but only after the other passes, which need the results.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from aiotf._optimize.draft import Draft
from aiotf._program.references import control_inputs
from aiotf._values.dtypes import Array, DType

_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "AddV2": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "RealDiv": np.divide,
    "Maximum": np.maximum,
    "Neg": np.negative,
    "Square": np.square,
    "Sqrt": np.sqrt,
    "Reciprocal": np.reciprocal,
    "Rsqrt": lambda x: np.reciprocal(np.sqrt(x)),
}
_LAYOUT: dict[str, Callable[..., Any]] = {
    "Reshape": lambda node, x, shape: x.reshape(shape),
    "Transpose": lambda node, x, order: x.transpose(order),
    "ExpandDims": lambda node, x, axis: np.expand_dims(x, axis.item()),
    "Squeeze": lambda node, x: x.squeeze(tuple(node.attr["squeeze_dims"].list.i) or None),
}


def fold_constants(draft: Draft) -> None:
    for node in draft.own_nodes():
        if node.op not in (*_ARITHMETIC, *_LAYOUT, "Cast") or control_inputs(node):
            continue
        if all(map(draft.is_constant, node.input)):
            operands = [value for value in map(draft.value, node.input) if value is not None]
            if len(operands) == len(node.input) and (result := _compute(node, operands)) is not None:
                draft.make_constant(node, np.asarray(result))
    draft.prune()


def _compute(node: Any, operands: list[Array]) -> Any:
    try:
        if node.op == "Cast":
            return operands[0].astype(np.float32) if node.attr["DstT"].type == DType.float32 else None
        if node.op in _LAYOUT:
            return _LAYOUT[node.op](node, *operands)
        # A broadcast may be far larger than its operands.
        if operands[0].dtype != np.float32 or np.broadcast(*operands).size > max(x.size for x in operands):
            return None
        with np.errstate(all="ignore"):
            return _ARITHMETIC[node.op](*operands)
    except ValueError:  # the shapes do not fit, which is for TensorFlow to report
        return None
