"""Folds batch norms, and any other scale or offset for each channel, into the weights of the op before them.

What is left is that op and one BiasAdd, which TensorFlow fuses with each other and with the activation.
"""

import numpy as np

from aiotf._optimize.draft import Draft
from aiotf._optimize.nodes import Node
from aiotf._optimize.products import affine_steps, own_weights
from aiotf._optimize.rules import require, rule


@rule("Conv2D", "Conv3D", "DepthwiseConv2dNative", "MatMul")
def fold_scales(draft: Draft, node: Node) -> None:
    weights, layout = own_weights(node)
    with np.errstate(all="ignore"):
        steps = affine_steps(node, weights, layout)
        if [step.end.producer.op for step in steps[1:]] in ([], ["BiasAdd"]):
            return
        end, scale, offset = steps[-1]
        scaled = weights if (scale == 1).all() else weights * scale.reshape(layout).astype(np.float32)
        bias = offset.astype(np.float32)
    require(np.isfinite(scaled).all() and np.isfinite(bias).all(), "a folded weight would not be finite")
    draft.replace(end, draft.add("BiasAdd", draft.like(node, node.inputs[0], scaled), bias))
