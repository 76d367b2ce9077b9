"""What several passes need to know of a convolution or a dense layer, and of the arithmetic that follows it."""

import math
from typing import Any, NamedTuple

import numpy as np

from aiotf._optimize.nodes import Node, Value
from aiotf._optimize.rules import attempt, given, require
from aiotf._values.dtypes import Array

_BATCH_NORMS = ("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3")
_AFFINE = ("BiasAdd", "AddV2", "Sub", "Mul", "RealDiv", *_BATCH_NORMS)
# An offset beyond this is taken to cancel a product of the same size, as a batch norm's does over raw features near
# 100,000. What is left then shows how the product was rounded, and any other order of its sums gives another answer.
LARGEST_OFFSET = 256
# With larger weights, a layer could overflow on an input that `check_magnitudes` lets through.
_LARGEST_WEIGHT = 1e12


class Affine(NamedTuple):
    """`end` is a product's output, times `scale`, plus `offset`. Both have a float64 for each channel."""

    end: Value
    scale: Array
    offset: Array


def largest_magnitude(array: Array) -> float:
    """Infinity if there is a NaN."""
    largest = max(float(array.max(initial=0)), -float(array.min(initial=0)))
    return math.inf if math.isnan(largest) else largest


def own_weights(product: Node) -> tuple[Array, tuple[int, ...]]:
    """The weights, and the shape in which a scale for each output channel broadcasts over them."""
    x, operand = product.inputs
    weights = given(operand.constant, "its weights are not constant")
    # They would have to be copied for each user, as for each step of an unrolled loop.
    require(len(operand.users) == 1, "its weights are shared")
    require(weights.size, "its weights are empty")
    require(largest_magnitude(weights) < _LARGEST_WEIGHT, "its weights are huge or not finite")
    require(product.is_channels_last, "its channels come first")
    if product.op == "MatMul":
        return weights, (weights.shape[0], 1) if product.attr("transpose_b") else weights.shape[1:]
    # TensorFlow takes an image with more channels than the filter for a grouped convolution, which only Conv2D has.
    knows_groups = product.op == "Conv2D" and x.size(-1) is not None
    require(x.size(-1) == weights.shape[-2] or knows_groups, "it may be grouped")
    if product.op == "DepthwiseConv2dNative":
        require(product.attr("padding") != "EXPLICIT", "no fused depthwise kernel takes explicit padding")
        return weights, weights.shape[2:]
    return weights, weights.shape[-1:]


def affine_steps(product: Node, weights: Array, layout: tuple[int, ...]) -> list[Affine]:
    """The product, and then each scale or offset for each channel that is the only use of the one before."""
    channels = math.prod(layout)
    steps = [Affine(product.output, np.ones(channels), np.zeros(channels))]
    cancelled = np.zeros(channels)  # the largest offset so far, in the scale of the last step
    with attempt("The search for scales", product), np.errstate(all="ignore"):
        while (user := steps[-1].end.sole_user) is not None and user.op in _AFFINE and user.is_plain_float:
            scale, offset = _scale_and_offset(user, steps[-1].end, channels, weights.ndim)
            steps.append(Affine(user.output, steps[-1].scale * scale, steps[-1].offset * scale + offset))
            cancelled = np.maximum(cancelled * np.abs(scale), np.abs(steps[-1].offset))
    require(cancelled.max() <= LARGEST_OFFSET, "an offset after it is so large that rounding would show")
    return steps


def _scale_and_offset(node: Node, x: Value, channels: int, rank: int) -> tuple[Any, Any]:
    require(node.is_channels_last, "what follows it has its channels first")
    constants = []
    for operand in node.inputs:
        if operand is not x:
            value = given(operand.constant, "what follows it has an operand that is not constant")
            require(value.ndim <= rank, "a constant adds an axis")
            require(value.size in (1, channels), "a constant widens it")
            require(value.shape[-1:] in ((), (value.size,)), "a constant varies along another axis than the channels")
            constants.append(value.astype(np.float64).reshape(-1))
    x_is_first, constant = node.inputs[0] is x, constants[0]
    if node.op in _BATCH_NORMS:
        require(not node.attr("is_training"), "its batch norm is training")
        require(not any(output.users for output in node.outputs[1:]), "its batch norm's statistics are used")
        gamma, beta, mean, variance = constants
        scale = gamma / np.sqrt(variance + node.attr("epsilon"))
        return scale, beta - mean * scale
    if node.op == "RealDiv":
        require(x_is_first, "it is a divisor")
        return 1 / constant, 0
    if node.op == "Sub":
        return (1, -constant) if x_is_first else (-1, constant)
    return (constant, 0) if node.op == "Mul" else (1, constant)
