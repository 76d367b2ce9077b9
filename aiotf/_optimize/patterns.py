"""Recognizes a formula among a draft's float32 nodes.

A pattern is one of:
- a tuple of an op and the patterns of its one or two operands. A Mean must be over the last axis, and keep it;
- a list of patterns, of which any may fit;
- a float, for a scalar constant of that value;
- a name, for any tensor, but the same one wherever the name recurs.
"""

import math
from collections.abc import Iterator
from typing import Any

from aiotf._optimize.draft import Draft, is_plain_float

_COMMUTATIVE = ("AddV2", "Mul", "Maximum", "SquaredDifference")


def matches(draft: Draft, tensor: str, pattern: Any, named: dict[str, str]) -> Iterator[dict[str, str]]:
    """Each way to extend `named`, the tensors for the pattern's names, so that `tensor` fits the pattern."""
    if isinstance(pattern, str):
        if named.get(pattern, tensor) == tensor:
            yield {**named, pattern: tensor}
    elif isinstance(pattern, float):
        value = draft.value(tensor)
        if value is not None and not value.ndim and math.isclose(value, pattern, rel_tol=1e-6):
            yield named
    elif isinstance(pattern, list):
        for alternative in pattern:
            yield from matches(draft, tensor, alternative, named)
    elif (node := draft.producer(tensor)).op == pattern[0] and is_plain_float(node):
        if len(pattern) == 2:
            if node.op != "Mean" or _is_over_last_axis(draft, node):
                yield from matches(draft, node.input[0], pattern[1], named)
            return
        for first, second in [node.input, node.input[::-1]] if node.op in _COMMUTATIVE else [node.input]:
            for partial in matches(draft, first, pattern[1], named):
                yield from matches(draft, second, pattern[2], partial)


def _is_over_last_axis(draft: Draft, mean: Any) -> bool:
    axes, shape = draft.value(mean.input[1]), draft.shapes.get(mean.input[0])
    if axes is None or axes.size != 1 or not shape:
        return False
    return bool(mean.attr["keep_dims"].b) and axes.item() in (-1, len(shape) - 1)
