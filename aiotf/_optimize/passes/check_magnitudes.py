"""Makes sure that no rewritten layer meets a NaN or an infinity, or makes one by overflowing.

An activation that runs in its layer's kernel may turn those into a plausible number, as oneDNN's ReLU turns NaN into 0.
And whether a sum overflows depends on the order of its terms, and on the scales that were folded into them.

The pass follows a bound on each tensor's magnitude through the graph. Where a layer's input has none, or one so high
that the layer could overflow, it adds a check to the run. That is one check for every eight layers or so of a CNN.
"""

import math

from aiotf._optimize.draft import Draft
from aiotf._optimize.nodes import Node, Value
from aiotf._optimize.onednn import KERNELS
from aiotf._optimize.products import largest_magnitude
from aiotf._values.dtypes import DType

# A check passes if the root of a tensor's sum of squares is below this.
_CHECKED = 1e12
# A bound above this counts as none. float32 goes 30,000 times higher, which leaves room for a scale that was folded.
_SAFE = 1e34

_PRODUCTS = frozenset({"Conv3D", "Conv2DBackpropInput", *KERNELS, *KERNELS.values()})
# No element of the result is larger than the largest of the first input.
_KEEPING = frozenset(
    {"Reshape", "Squeeze", "ExpandDims", "Transpose", "Identity", "EnsureShape", "Pad", "MirrorPad", "StridedSlice"}
    | {"Slice", "SplitV", "Relu", "Neg", "Abs", "MaxPool", "AvgPool"}
    | {"ResizeNearestNeighbor", "DepthToSpace", "SpaceToDepth"}
)
_SQUASHING = {"Relu6": 6.0, "Sigmoid": 1.0, "Tanh": 1.0, "Softmax": 1.0, "Erf": 1.0, "Erfc": 2.0}
_SUMS = frozenset({"AddV2", "Sub", "BiasAdd", "AddN", "Maximum", "Minimum"})


def check_magnitudes(draft: Draft) -> None:
    bounds: dict[Value, float] = {}

    def bound_of(value: Value) -> float:
        if value not in bounds and value.constant is not None:
            bounds[value] = largest_magnitude(value.constant)
        return bounds.get(value, math.inf)

    def checked_bound(node: Node) -> float:
        """The bound of a product's output, after any check of its input that a pass has made necessary."""
        x, weights, *bias = node.inputs[::-1][:2] if node.op == "Conv2DBackpropInput" else node.inputs
        gain = bound_of(weights) * _most_terms(node, weights)
        if node.is_new and not bound_of(x) * gain < _SAFE and bound_of(x) > _CHECKED:
            draft.focus = node
            check_magnitude(draft, x)
            bounds[x] = _CHECKED
        bound = bound_of(x) * gain + sum(map(bound_of, bias))
        return 6.0 if bound < _SAFE and "Relu6" in node.attr("fused_ops", ()) else bound

    for node in draft.own_nodes():
        if node.op in _PRODUCTS and node.output.dtype == DType.float32:
            bound = checked_bound(node)
        elif node.op in _KEEPING or (node.op == "Mean" and _is_over_a_fixed_count(node)):
            bound = bound_of(node.inputs[0])
        elif node.op in _SQUASHING:
            bound = _SQUASHING[node.op] if bound_of(node.inputs[0]) < _SAFE else math.inf
        elif node.op in _SUMS:
            bound = sum(map(bound_of, node.inputs))
        elif node.op == "Mul":
            bound = math.prod(map(bound_of, node.inputs))
        elif node.op == "ConcatV2":
            bound = max(map(bound_of, node.inputs[:-1]))
        else:
            continue
        if bound < _SAFE:  # which a NaN is not, as comes of an infinite bound times 0
            bounds.update(dict.fromkeys(node.outputs, bound))


def check_magnitude(draft: Draft, x: Value) -> None:
    is_small = draft.add("Less", draft.add("L2Loss", x), _CHECKED**2 / 2)
    draft.check_in_run(is_small, f"its input is not finite, or is beyond {_CHECKED:g}")


def _most_terms(product: Node, weights: Value) -> float:
    """How many products, at most, are summed for one element of the output."""
    sizes = [size or math.inf for size in weights.shape or (None,) * 4]
    if len(sizes) == 2:
        return sizes[bool(product.attr("transpose_b"))]
    if "Depthwise" in product.op:
        return sizes[0] * sizes[1]
    return math.prod(sizes) if product.op == "Conv2DBackpropInput" else math.prod(sizes[:-1])


def _is_over_a_fixed_count(mean: Node) -> bool:
    """The mean of no elements is NaN, and the sum of more than 30,000 could overflow."""
    axes = mean.inputs[1].constant
    return axes is not None and 0 < math.prod(mean.inputs[0].size(axis) or 0 for axis in axes.flat) <= 30_000
