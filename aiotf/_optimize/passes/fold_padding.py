"""Lets a convolution do the zero padding before it, which saves a copy of its input."""

import numpy as np

from aiotf._optimize.draft import Draft
from aiotf._optimize.nodes import Node
from aiotf._optimize.rules import given, require, rule


@rule("Conv2D", "DepthwiseConv2dNative")
def fold_padding(draft: Draft, node: Node) -> None:
    pad = node.inputs[0].producer
    if pad.op != "Pad" or not pad.is_plain_float:
        return
    require(node.is_channels_last, "its channels come first")
    require(set(node.attr("dilations")) == {1}, "it is dilated")
    require(node.attr("padding") == "VALID", "it pads too")
    image, amounts = pad.inputs[0], given(pad.inputs[1].constant, "its padding is not constant")
    weights = given(node.inputs[1].constant, "its weights are not constant")
    require(np.isfinite(weights).all(), "a weight would turn a zero of the padding into NaN")
    same = [_same_padding(image.size(axis), weights.shape[axis - 1], node.attr("strides")[axis]) for axis in (1, 2)]
    if amounts.tolist() == [[0, 0], *same, [0, 0]]:
        draft.replace(node.output, draft.like(node, image, node.inputs[1], padding="SAME"))
        return
    require(node.op == "Conv2D", "no fused depthwise kernel takes explicit padding")
    require(not amounts[[0, 3]].any(), "it pads the rows or the channels")
    require((weights.shape[:2] > amounts[1:3].T).all(), "a window would hold nothing but padding")
    explicit = {"padding": "EXPLICIT", "explicit_paddings": amounts.ravel().tolist()}
    draft.replace(node.output, draft.like(node, image, node.inputs[1], **explicit))


def _same_padding(size: int | None, window: int, stride: int) -> list[int] | None:
    """What SAME adds before and after one axis. With a stride, that depends on the size."""
    if size is None and stride > 1:
        return None
    total = max(window - ((size or 0) % stride or stride), 0)
    return [total // 2, total - total // 2]
