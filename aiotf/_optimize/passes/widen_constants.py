"""Repeats a constant for each colour along the width of the image, where a model normalizes its input.

Over fewer channels than a vector register holds, TensorFlow broadcasts one element at a time, eight times slower.
"""

import numpy as np

from aiotf._optimize.draft import Draft
from aiotf._optimize.nodes import Node
from aiotf._optimize.rules import given, require, rule

_FEWEST_VECTORIZED = 8


@rule("AddV2", "Sub", "Mul", "RealDiv")
def widen_constants(draft: Draft, node: Node) -> None:
    x, operand = node.inputs
    value, channels = operand.constant, x.size(-1) or 0
    if value is None or x.rank != 4 or not 1 < channels < _FEWEST_VECTORIZED or value.size != channels:
        return
    require(value.shape[-1] == channels and value.ndim <= 4, "its constant is not one for each channel")
    width = given(x.size(-2), "its width is not proven")
    draft.replace(node.output, draft.like(node, x, np.tile(value.ravel(), (width, 1))))
