"""Also the guards of aiotf/_optimize/products.py, which this pass shares with the choice of kernels."""

import numpy as np
import pytest

from aiotf._optimize.passes.fold_constants import fold_constants
from aiotf._optimize.passes.fold_scales import fold_scales
from tests.support.passes import IMAGE, ROW, assert_declines, assert_rewrites

FOLDED = [
    (lambda g, x: g.norm(g.BiasAdd(g.conv(x, out=300), g.w(300))), IMAGE, "Mul AddV2"),
    (lambda g, x: g.fused_norm(g.conv(x))[0], IMAGE, "FusedBatchNormV3"),
    (lambda g, x: (g.w(1, 1, 1, 4) - g.conv(x) / g.w(4, low=0.5)) * 3.0 - g.w(1), IMAGE, "Mul Sub RealDiv"),
    (lambda g, x: g.norm(g.depthwise(x, out=2)), IMAGE, "Mul"),
    (lambda g, x: g.norm(g.Conv3D(x, g.w(2, 2, 2, 2, 3), strides=[1] * 5, padding="VALID")), (None, 4, 4, 4, 2), "Mul"),
    (lambda g, x: g.norm(g.MatMul(g.norm(g.dense(x)), g.w(7, 5), transpose_b=True)), ROW, "Mul"),
]


@pytest.mark.parametrize(("build", "shape", "gone"), FOLDED)
def test_scales_go_into_the_weights(build, shape, gone):
    assert_rewrites([fold_constants, fold_scales], build, shape, gone=gone, left="BiasAdd")


def test_a_tensor_that_is_fetched_too_is_still_computed():
    def build(g, x):
        y = g.conv(x) * g.w(4)
        return y, y * g.w(4)

    assert assert_rewrites(fold_scales, build).after["Mul"] == 1


def shared(g, x):
    weights = g.w(3, 3, 4, 4)
    return g.conv(g.conv(x, weights=weights) * g.w(4), weights=weights)


EXPLICIT = {"padding": "EXPLICIT", "explicit_paddings": [0, 0, 1, 1, 1, 1, 0, 0]}
GUARDS = {
    "its weights are not constant": lambda g, x: g.conv(x, weights=g.unknown(g.w(3, 3, 4, 4))) * g.w(4),
    "its weights are shared": shared,
    "its weights are empty": lambda g, x: g.dense(g.Reshape(x, [-1, 4]), 0) * 2.0,
    "huge or not finite": lambda g, x: g.conv(x, weights=g.const(np.full((1, 1, 4, 4), 1e37))) * 100.0,
    "its channels come first": lambda g, x: g.conv(x, data_format="NCHW") * g.w(4),
    "it may be grouped": lambda g, x: g.conv(g.claim(x, x.shape), weights=g.w(3, 3, 2, 6)) * g.w(6),
    "takes explicit padding": lambda g, x: g.depthwise(x, **EXPLICIT) * g.w(4),
    "rounding would show": lambda g, x: (g.conv(x) - 1e5) * 0.01,
    "has its channels first": lambda g, x: g.BiasAdd(g.conv(x), g.w(4), data_format="NCHW") * g.w(4),
    "an operand that is not constant": lambda g, x: g.conv(x) * x,
    "adds an axis": lambda g, x: g.conv(x) * g.w(1, 1, 1, 1, 4),
    "widens it": lambda g, x: g.conv(x, out=1) * g.w(5),
    "another axis than the channels": lambda g, x: g.conv(x) * g.w(4, 1),
    "is training": lambda g, x: g.FusedBatchNormV3(g.conv(x), *(g.w(4, low=0.2) for _ in range(4)))[0],
    "statistics are used": lambda g, x: g.fused_norm(g.conv(x))[:2],
    "it is a divisor": lambda g, x: g.w(4) / g.conv(x),
    "a scale is huge": lambda g, x: g.conv(x) * 1e38,
}


@pytest.mark.parametrize("reason", GUARDS)
def test_guards(reason):
    """The image is as wide as it is deep, so a scale along another axis looks like one for each channel."""
    assert_declines(fold_scales, GUARDS[reason], (None, 4, 4, 4), reason=reason)
