"""Grouped convolutions, which TensorFlow's own kernel computes one group after another."""

from aiotf._optimize.draft import Draft
from aiotf._optimize.nodes import Node
from aiotf._optimize.rules import given, require, rule


@rule("Conv2D")
def groups_as_depthwise(draft: Draft, node: Node) -> None:
    """With a group for each channel, as in ConvNeXt, it is a depthwise convolution."""
    x, operand = node.inputs
    channels = x.size(-1) or 1
    if operand.size(2) != 1 or channels == 1 or (operand.size(3) or 0) % channels:
        return
    weights = given(operand.constant, "its weights are not constant")
    require(node.is_channels_last, "its channels come first")
    require(len(set(node.attr("strides")[1:3])) == 1, "a depthwise convolution has one stride for both axes")
    require(set(node.attr("dilations")) == {1}, "the depthwise kernel ignores dilation")
    attrs = {key: node.attrs[key] for key in ("strides", "padding", "explicit_paddings")}
    weights = weights.reshape(*weights.shape[:2], channels, -1)
    draft.replace(node.output, draft.add("DepthwiseConv2dNative", x, weights, **attrs))


@rule("BiasAdd")
def keep_groups_unfused(draft: Draft, node: Node) -> None:
    """Without oneDNN, TensorFlow fuses a grouped convolution with a BiasAdd, and then has no kernel for the pair.

    So the last pass before the choice of kernels writes such a bias as a plain sum, which TensorFlow leaves apart.
    """
    convolution = node.inputs[0].producer
    if convolution.op == "Conv2D" and node.is_channels_last:
        x, weights = convolution.inputs
        if x.size(-1) not in (None, weights.size(2)) and node.inputs[1].shape == (weights.size(3),):
            draft.replace(node.output, draft.add("AddV2", *node.inputs))
