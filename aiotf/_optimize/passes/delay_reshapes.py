"""Moves the Reshape after a MatMul, or the Squeeze of a 1-D convolution, past the bias and activation that follow it.

With the reshaping out of the way, those can be folded into the weights or fused with the product.
"""

import math
from typing import Any

import numpy as np

from aiotf._optimize.draft import Draft, is_channels_last, is_plain_float
from aiotf._values.dtypes import Array

ELEMENTWISE = frozenset(
    {"BiasAdd", "AddV2", "Sub", "Mul", "RealDiv", "Neg", "Square", "Pow"}
    | {"Relu", "Relu6", "LeakyRelu", "Elu", "Sigmoid", "Tanh", "Erf", "Erfc"}
)


def delay_reshapes(draft: Draft) -> None:
    # For each tensor that is a reshaped one: the first node that reshaped it, and the axes that its channels became.
    views: dict[str, tuple[Any, tuple[int, ...]]] = {}
    for node in draft.own_nodes():
        if not is_plain_float(node):
            continue
        if node.op in ("Reshape", "Squeeze"):
            if channel_axes := _channel_axes(draft, node):
                views[node.name] = node, channel_axes
        elif node.op in ELEMENTWISE and is_channels_last(node):
            found = [views[operand] for operand in node.input if operand in views]
            if found and all(view is found[0] for view in found) and _move_before(draft, node, views, *found[0]):
                views[node.name] = found[0]
    draft.prune()


def _channel_axes(draft: Draft, node: Any) -> tuple[int, ...]:
    """The sizes of the last axes of `node`, if together they are the channels of the product that it reshapes."""
    product, shape = draft.producer(node.input[0]), draft.shapes.get(node.name)
    if product.op not in ("MatMul", "Conv2D", "DepthwiseConv2dNative") or not is_channels_last(product):
        return ()
    weights = draft.value(product.input[1])
    if weights is None or not shape:
        return ()
    if product.op == "MatMul":
        channels = weights.shape[0 if product.attr["transpose_b"].b else 1]
    else:
        channels = math.prod(weights.shape[3 if product.op == "Conv2D" else 2 :])
    axes: tuple[int, ...] = ()
    for size in reversed(shape):
        if size is None:
            break
        axes = (size, *axes)
        if math.prod(axes) == channels:
            return axes
    return ()


def _move_before(draft: Draft, node: Any, views: dict[str, Any], reshape: Any, channel_axes: tuple[int, ...]) -> bool:
    rank = len(draft.shapes[reshape.name] or ())
    constants = {}
    for operand in node.input:
        if operand not in views:
            value = draft.value(operand)
            if value is None or value.ndim > rank or (flat := _along_channels(value, channel_axes)) is None:
                return False
            constants[operand] = flat
    operands = [
        draft.constant(node, constants[operand]) if operand in constants else draft.nodes[operand].input[0]
        for operand in node.input
    ]
    moved = draft.adopt(node, draft.fresh_name(f"{node.name}/{node.op}"), operands)
    name = node.name
    node.CopyFrom(reshape)
    node.name, node.input[0] = name, moved.name
    return True


def _along_channels(value: Array, channel_axes: tuple[int, ...]) -> Array | None:
    """A scalar as it is, or else a vector with an element for each channel. None if it varies along another axis."""
    if not value.ndim:
        return value
    if math.prod(value.shape[: -len(channel_axes)]) != 1:
        return None
    try:
        return np.broadcast_to(value.reshape(value.shape[-len(channel_axes) :]), channel_axes).flatten()
    except ValueError:
        return None
