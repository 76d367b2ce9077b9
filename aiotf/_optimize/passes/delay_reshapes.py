"""Moves the Reshape after a MatMul, or the Squeeze of a 1-D convolution, past the bias and activation that follow it.

With the reshaping out of the way, those can be folded into the weights or fused with the product.
"""

import math

import numpy as np

from aiotf._optimize.draft import Draft
from aiotf._optimize.nodes import Node, Value
from aiotf._optimize.patterns import ELEMENTWISE
from aiotf._optimize.rules import given, require, rule
from aiotf._util.toposort import needs_first
from aiotf._values.dtypes import Array


@rule(*ELEMENTWISE)
def delay_reshapes(draft: Draft, node: Node) -> None:
    views = [operand.producer for operand in node.inputs if operand.constant is None]
    if not views or any(view.op not in ("Reshape", "Squeeze") or not view.is_plain_float for view in views):
        return
    view, products = views[0], {_product_behind(view.inputs[0]) for view in views}
    require(node.is_channels_last, "its channels come first")
    require(len(products) == 1, "its operands come from different products")
    require(all(_form(other) == _form(view) for other in views), "its operands are reshaped differently")
    operands = [x.producer.inputs[0] if x.constant is None else _along_channels(x.constant, view) for x in node.inputs]
    draft.replace(node.output, draft.like(view, draft.like(node, *operands), *view.inputs[1:]))


def _form(view: Node) -> object:
    return view.inputs[0].shape, view.inputs[1:], view.attr("squeeze_dims")


def _product_behind(value: Value) -> Node:
    """The product that `value` is computed from, element by element."""
    nodes = needs_first([value.producer], lambda node: node.needs() if node.op in ELEMENTWISE else ())
    sources = [node for node in nodes if node.op not in ELEMENTWISE and node.op != "Const"]
    is_product = [node.op for node in sources] in (["MatMul"], ["Conv2D"], ["DepthwiseConv2dNative"])
    require(is_product, "what is reshaped does not come from one product")
    return sources[0]


def _along_channels(value: Array, view: Node) -> Array:
    """A scalar as it is, or else a vector with an element for each of the channels that `view` reshapes."""
    if not value.ndim:
        return value
    shape, channels = view.output.shape or (), view.inputs[0].size(-1)
    tails = (shape[start:] for start in reversed(range(len(shape))))
    whole = next((tail for tail in tails if math.prod(size or 0 for size in tail) == channels), None)
    axes = [size or 0 for size in given(whole, "the channels do not become the last axes")]
    require(value.ndim <= len(shape), "a constant adds an axis")
    require(math.prod(value.shape[: -len(axes)]) == 1, "a constant varies along another axis than the channels")
    own = value.shape[-len(axes) :]
    require(all(size in (1, axis) for size, axis in zip(own[::-1], axes[::-1], strict=False)), "a constant widens it")
    return np.broadcast_to(value.reshape(own), axes).flatten()
