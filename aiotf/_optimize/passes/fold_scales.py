"""Folds batch norms, and any other scale or offset for each channel, into the weights of the op before them.

What is left is that op and one BiasAdd, which TensorFlow fuses with each other and with the activation.
"""

import numpy as np

from aiotf._optimize.draft import Draft
from aiotf._optimize.nodes import Node
from aiotf._optimize.products import affine_steps, largest_magnitude, own_weights
from aiotf._optimize.rules import require, rule

_LARGEST_SCALE = 1e6  # so that the scaled weights stay far from overflowing


@rule("Conv2D", "Conv3D", "DepthwiseConv2dNative", "MatMul")
def fold_scales(draft: Draft, node: Node) -> None:
    weights, layout = own_weights(node)
    steps = affine_steps(node, weights, layout)
    if [step.end.producer.op for step in steps[1:]] in ([], ["BiasAdd"]):
        return
    end, scale, offset = steps[-1]
    require(largest_magnitude(scale) < _LARGEST_SCALE, "a scale is huge")
    if (scale != 1).any():
        weights = weights * scale.reshape(layout).astype(np.float32)
    draft.replace(end, draft.add("BiasAdd", draft.like(node, node.inputs[0], weights), offset.astype(np.float32)))
