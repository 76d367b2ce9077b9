import numpy as np
import pytest

from aiotf._optimize.passes.fold_padding import fold_padding
from tests.support.passes import ANY_IMAGE, IMAGE, assert_declines, assert_rewrites


@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (lambda g, x: g.conv(g.pad(x, 2, 1), padding="VALID"), IMAGE),
        (lambda g, x: g.depthwise(g.pad(x, 1, 1), padding="VALID"), ANY_IMAGE),
        (lambda g, x: g.depthwise(g.pad(x, 0, 1), strides=2, padding="VALID"), IMAGE),
    ],
)
def test_the_convolution_pads(build, shape):
    assert_rewrites(fold_padding, build, shape, gone="Pad")


def padded(g, x, amounts=((0, 0), (1, 0), (1, 0), (0, 0)), **attrs):
    return g.conv(g.Pad(x, amounts), **{"padding": "VALID", **attrs})


GUARDS = {
    "its channels come first": lambda g, x: padded(g, x, weights=g.w(3, 3, 9, 4), data_format="NCHW"),
    "it is dilated": lambda g, x: padded(g, x, dilations=[1, 2, 2, 1]),
    "it pads too": lambda g, x: padded(g, x, padding="SAME"),
    "its padding is not constant": lambda g, x: padded(
        g, x, g.unknown(g.const([[0, 0]] * 4, "int32")), weights=g.w(3, 3, 4, 4)
    ),
    "its weights are not constant": lambda g, x: padded(g, x, weights=g.unknown(g.w(3, 3, 4, 4))),
    "into NaN": lambda g, x: padded(g, x, weights=g.const(np.full((3, 3, 4, 4), np.inf))),
    "no fused depthwise kernel": lambda g, x: g.depthwise(g.pad(x, 1, 1), strides=2, padding="VALID"),
    "it pads the rows or the channels": lambda g, x: padded(g, x, [[0, 0], [1, 0], [1, 0], [0, 1]]),
    "nothing but padding": lambda g, x: g.conv(g.pad(x, 3, 3), padding="VALID"),
}


@pytest.mark.parametrize("reason", GUARDS)
def test_guards(reason):
    assert_declines(fold_padding, GUARDS[reason], reason=reason)


def test_a_claimed_size_is_not_relied_on():
    """Padding that is SAME for 8 pixels is not for 9."""

    def build(g, x):
        return g.depthwise(g.pad(g.claim(x, IMAGE), 0, 1), strides=2, padding="VALID", weights=g.w(3, 3, 4, 1))

    assert_declines(fold_padding, build, ANY_IMAGE, reason="no fused depthwise kernel")
