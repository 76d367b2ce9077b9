"""Averages pixels before a 1x1 convolution and not after it, so that fewer are convolved, as in a DenseNet."""

from aiotf._optimize.draft import Draft
from aiotf._optimize.nodes import Node
from aiotf._optimize.rules import given, require, rule


@rule("AvgPool")
def hoist_pools(draft: Draft, node: Node) -> None:
    convolution = node.inputs[0].producer
    if convolution.op != "Conv2D" or not convolution.is_plain_float or set(node.attr("strides")) == {1}:
        return
    weights = given(convolution.inputs[1].constant, "its weights are not constant")
    require(convolution.output.sole_user is node, "the convolution has other uses")
    require(node.is_channels_last and convolution.is_channels_last, "its channels come first")
    require(weights.shape[:2] == (1, 1), "the convolution mixes pixels")
    require(set(convolution.attr("strides")) == {1}, "the convolution skips pixels")
    require(convolution.attr("padding") != "EXPLICIT", "the convolution adds pixels")
    draft.replace(node.output, draft.like(convolution, draft.like(node, convolution.inputs[0]), convolution.inputs[1]))
