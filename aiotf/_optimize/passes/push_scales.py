"""Moves the scale of a batch norm that comes before its convolution, as in a DenseNet, into that one's weights.

For a positive scale, relu(scale * x + offset) is scale * relu(x + offset / scale). That saves a pass over the image.
"""

import numpy as np

from aiotf._optimize.draft import Draft
from aiotf._optimize.nodes import Node
from aiotf._optimize.patterns import matches
from aiotf._optimize.products import LARGEST_OFFSET, largest_magnitude, own_weights
from aiotf._optimize.rules import given, require, rule

_NORMALIZED = ("Relu", ("AddV2", ("Mul", "x", "scale"), "offset"))
# Within these, neither the new offset nor the new weights come near the limits of float32.
_SMALLEST_SCALE, _LARGEST_SCALE = 1e-6, 1e6


@rule("Conv2D")
def push_scales(draft: Draft, node: Node) -> None:
    relu = node.inputs[0]
    found = next((named for named in matches(relu, _NORMALIZED, {}) if named["scale"].is_constant), None)
    if found is None:
        return
    weights, _ = own_weights(node)
    x, total = found["x"], relu.producer.inputs[0]
    scale, offset = (given(found[name].constant, "its offset is not constant") for name in ("scale", "offset"))
    require(relu.sole_user and total.sole_user, "the batch norm has other uses")
    require(x.rank == 4 and scale.shape == offset.shape == (x.size(-1),) == weights.shape[2:3], "it is not per channel")
    require(np.all((scale > _SMALLEST_SCALE) & (scale < _LARGEST_SCALE)), "a scale is negative, tiny or huge")
    require(largest_magnitude(offset) <= LARGEST_OFFSET, "its offset cancels large inputs, which shows their rounding")
    shifted = draft.add("Relu", draft.add("BiasAdd", x, offset / scale))
    draft.replace(node.output, draft.like(node, shifted, weights * scale[:, None]))
