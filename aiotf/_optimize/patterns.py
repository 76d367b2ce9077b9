"""Recognizes a formula among a draft's float32 nodes.

A pattern is one of:
- a tuple of an op and the patterns of its one or two operands. A Mean must be over the last axis, and keep it;
- a list of patterns, of which any may fit;
- a float, for a scalar constant of that value;
- a name, for any value, but the same one wherever the name recurs.
"""

import math
from collections.abc import Iterator
from typing import Any

from aiotf._optimize.nodes import Node, Value

# Each element of the result depends on one element of each operand.
ELEMENTWISE = frozenset(
    {"BiasAdd", "AddV2", "Sub", "Mul", "RealDiv", "Neg", "Square", "Pow"}
    | {"Relu", "Relu6", "LeakyRelu", "Elu", "Sigmoid", "Tanh", "Erf", "Erfc"}
)
_COMMUTATIVE = ("AddV2", "Mul", "Maximum", "SquaredDifference")


def matches(value: Value, pattern: Any, named: dict[str, Value]) -> Iterator[dict[str, Value]]:
    """Each way to extend `named`, the values for the pattern's names, so that `value` fits the pattern."""
    if isinstance(pattern, str):
        if named.get(pattern, value) is value:
            yield {**named, pattern: value}
    elif isinstance(pattern, float):
        if (array := value.constant) is not None and not array.ndim and math.isclose(array, pattern, rel_tol=1e-6):
            yield named
    elif isinstance(pattern, list):
        for alternative in pattern:
            yield from matches(value, alternative, named)
    elif (node := value.producer).op == pattern[0] and node.is_plain_float:
        if len(pattern) == 2:
            if node.op != "Mean" or _is_over_last_axis(node):
                yield from matches(node.inputs[0], pattern[1], named)
            return
        for first, second in [node.inputs, node.inputs[::-1]] if node.op in _COMMUTATIVE else [node.inputs]:
            for partial in matches(first, pattern[1], named):
                yield from matches(second, pattern[2], partial)


def _is_over_last_axis(mean: Node) -> bool:
    axes, last = mean.inputs[1].constant, (mean.inputs[0].rank or 0) - 1
    return axes is not None and mean.attr("keep_dims") and axes.ravel().tolist() in ([-1], [last])
