"""Folds batch norms, and any other scale or offset for each channel, into the weights of the op before them.

What is left is that op and one BiasAdd, which TensorFlow fuses with each other and with the activation.
"""

from typing import Any

import numpy as np

from aiotf._optimize.draft import FLOAT, Draft, is_channels_last, is_plain_float
from aiotf._values.dtypes import Array

_BATCH_NORMS = ("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3")


def fold_scales(draft: Draft) -> None:
    uses = draft.uses()
    used_tensors = {text for node in draft.nodes.values() for text in node.input}
    for node in draft.find("Conv2D", "Conv3D", "DepthwiseConv2dNative", "MatMul"):
        # Shared weights would have to be copied for each of their users.
        weights = draft.value(node.input[1]) if len(uses[node.input[1]]) == 1 else None
        if weights is None or (layout := channel_layout(draft, node, weights)) is None:
            continue
        channels = int(np.prod(layout))
        scale, offset, last = np.ones(channels), np.zeros(channels), node
        while len(uses[last.name]) == 1:
            (user,) = uses[last.name]
            step = _scale_and_offset(draft, user, last.name, channels, weights.ndim)
            if step is None or any(f"{user.name}:{port}" in used_tensors for port in range(1, 6)):
                break
            scale, offset, last = scale * step[0], offset * step[0] + step[1], user
        if last is node:
            continue
        with np.errstate(all="ignore"):
            scaled = weights if (scale == 1).all() else weights * scale.reshape(layout).astype(np.float32)
            bias = offset.astype(np.float32)
        if np.isfinite(bias).all() and np.isfinite(scaled).all():
            if scaled is not weights:
                draft.values.pop(node.input[1])  # so that only one layer's weights are held twice
                node.input[1] = draft.constant(node, scaled)
            draft.replace(last, "BiasAdd", [node.name, draft.constant(last, bias)], T=FLOAT)
    draft.prune()


def channel_layout(draft: Draft, node: Any, weights: Array) -> tuple[int, ...] | None:
    """The shape in which a scale for each output channel broadcasts over the weights."""
    if not is_channels_last(node) or not weights.size:
        return None
    if node.op == "MatMul":
        return (weights.shape[0], 1) if node.attr["transpose_b"].b else weights.shape[1:]
    if node.op == "DepthwiseConv2dNative":
        return None if node.attr["padding"].s == b"EXPLICIT" else weights.shape[2:]  # which no fused kernel takes
    # Without oneDNN, TensorFlow fuses a grouped convolution with a BiasAdd and then has no kernel for the pair.
    shape = draft.shapes.get(node.input[0])
    return weights.shape[-1:] if shape and shape[-1] == weights.shape[-2] else None


def _scale_and_offset(draft: Draft, node: Any, x: str, channels: int, rank: int) -> tuple[Any, Any] | None:
    """If `node` computes `x * scale + offset` with finite constants for each channel, those two."""
    if node.op not in ("BiasAdd", "AddV2", "Sub", "Mul", "RealDiv", *_BATCH_NORMS):
        return None
    if not is_plain_float(node) or not is_channels_last(node):
        return None
    constants = []
    for operand in node.input:
        if operand != x:
            value = draft.value(operand)
            if value is None or value.ndim > rank or value.size not in (1, channels) or not np.isfinite(value).all():
                return None
            if value.ndim and value.shape[-1] != value.size:
                return None
            constants.append(value.astype(np.float64).reshape(-1))
    x_is_first, constant = node.input[0] == x, constants[0]
    if node.op in _BATCH_NORMS:
        gamma, beta, mean, variance = constants
        variance = variance + node.attr["epsilon"].f
        if node.attr["is_training"].b or (variance <= 0).any():
            return None
        return gamma / np.sqrt(variance), beta - mean * gamma / np.sqrt(variance)
    if node.op == "Mul":
        return constant, 0
    if node.op == "RealDiv":
        return (1 / constant, 0) if x_is_first and constant.all() else None
    if node.op == "Sub":
        return (1, -constant) if x_is_first else (-1, constant)
    return 1, constant
