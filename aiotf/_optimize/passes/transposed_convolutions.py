"""Writes a transposed convolution as a usual one, which computes all the pixels of an output block as its channels.

TensorFlow's kernel for the transposed form is half as fast, and nothing can be folded into it or fused with it.
"""

import numpy as np

from aiotf._optimize.draft import Draft
from aiotf._optimize.nodes import Node, Value
from aiotf._optimize.patterns import ELEMENTWISE
from aiotf._optimize.rules import given, require, rule
from aiotf._values.dtypes import Array

# The new window is padded with zeros where the old one is not a whole number of blocks. This limits that extra work.
_MOST_WORK = 2.25


@rule("Conv2DBackpropInput")
def transposed_as_convolutions(draft: Draft, node: Node) -> None:
    sizes, operand, x = node.inputs
    weights = given(operand.constant, "its weights are not constant")
    _, stride, other_stride, _ = node.attr("strides")
    require(node.is_channels_last, "its channels come first")
    require(np.isfinite(weights).all(), "a weight would turn a zero of the padding into NaN")
    require(stride == other_stride and stride > 1, "its blocks are not square")
    require(set(node.attr("dilations")) == {1}, "it is dilated")
    require(min(weights.shape[:2]) >= stride, "its window is smaller than a block")
    fits_blocks = node.attr("padding") == "VALID" and weights.shape[:2] == (stride, stride)
    require(fits_blocks or node.attr("padding") == "SAME", "its output has a border")
    require(x.size(-1) == weights.shape[3], "its input's channels are not proven")
    (rows, top), (columns, left) = (_taps(size, stride) for size in weights.shape[:2])
    require(rows.size * columns.size <= _MOST_WORK * weights.shape[0] * weights.shape[1], "it would be mostly zeros")

    # The index -1 picks the zeros that are added here.
    blocks = np.pad(weights, [(0, 1), (0, 1), (0, 0), (0, 0)])[rows[:, None, :, None], columns[None, :, None, :]]
    window = blocks.transpose(0, 1, 5, 2, 3, 4).reshape(len(rows), len(columns), weights.shape[3], -1)
    paddings = [0, 0, top, len(rows) - 1 - top, left, len(columns) - 1 - left, 0, 0]
    padding = {"padding": "EXPLICIT", "explicit_paddings": paddings} if any(paddings) else {"padding": "SAME"}
    convolved = draft.add("Conv2D", x, window, strides=[1, 1, 1, 1], **padding)
    made = draft.add("Mul", draft.add("Shape", x), [1, stride, stride, 0])
    made = draft.add("AddV2", made, [0, 0, 0, weights.shape[2]])
    draft.check_in_run(draft.add("Equal", made, sizes), "its output is not a block for each pixel")
    draft.replace(node.output, draft.add("DepthToSpace", convolved, block_size=stride))


def _taps(size: int, stride: int) -> tuple[Array, int]:
    """Along one axis, which weight joins each pixel of the new window to each place in a block, or -1 if none does.

    Also returns how many of the window's pixels come before the block's own.
    """
    cropped = (size - stride) // 2
    before, after = (size - 1 - cropped) // stride, (stride - 1 + cropped) // stride
    taps = np.arange(stride) + cropped - stride * np.arange(-before, after + 1)[:, None]
    return np.where((taps >= 0) & (taps < size), taps, -1), before


@rule(*ELEMENTWISE)
def delay_depth_to_space(draft: Draft, node: Node) -> None:
    """Puts a bias, a batch norm or an activation next to the convolution, where it can be folded or fused."""
    computed = [operand for operand in node.inputs if operand.constant is None]
    if len(computed) != 1 or (spread := computed[0].producer).op != "DepthToSpace":
        return
    require(spread.output.sole_user is node, "its input has other uses")
    require(node.is_channels_last and spread.is_channels_last, "its channels come first")

    def moved(operand: Value) -> Value | Array:
        if (value := operand.constant) is None:
            return spread.inputs[0]
        if not value.ndim:
            return operand
        is_vector = value.ndim <= 4 and value.size == value.shape[-1] == spread.output.size(-1)
        require(is_vector, "a constant is not one for each channel")
        return np.tile(value.ravel(), spread.attr("block_size") ** 2)

    draft.replace(node.output, draft.like(spread, draft.like(node, *map(moved, node.inputs))))
