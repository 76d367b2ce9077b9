import numpy as np
import pytest

from aiotf._optimize.passes.transposed_convolutions import delay_depth_to_space, transposed_as_convolutions
from tests.support.passes import ANY_IMAGE, assert_declines, assert_rewrites


def transposed(g, x, window=2, strides=2, padding="SAME", weights=None, fewer=0, **attrs):
    strides = [1, *np.broadcast_to(strides, 2).tolist(), 1]
    weights = g.w(*np.broadcast_to(window, 2), 3, 4) if weights is None else weights
    sizes = g.Shape(x) * [*strides[:3], 0] + [0, -fewer, -fewer, 3]
    return g.Conv2DBackpropInput(sizes, weights, x, strides=strides, padding=padding, **attrs)


@pytest.mark.parametrize(
    ("window", "strides", "padding"),
    [
        (2, 2, "VALID"),
        (3, 2, "SAME"),
        (4, 2, "SAME"),
        (5, 2, "SAME"),
        ((2, 3), 2, "SAME"),
        (4, 3, "SAME"),
        (8, 4, "SAME"),
    ],
)
def test_it_becomes_a_convolution(window, strides, padding):
    def build(g, x):
        return transposed(g, x, window, strides, padding)

    assert_rewrites(transposed_as_convolutions, build, ANY_IMAGE, gone="Conv2DBackpropInput")


def test_another_size_of_output_is_left_to_the_plain_graph():
    inputs = [np.ones((1, 3, 3, 4))]
    outcome = assert_rewrites(
        transposed_as_convolutions, lambda g, x: transposed(g, x, 3, fewer=1), ANY_IMAGE, inputs=inputs
    )
    assert outcome.fell_back == [True]


GUARDS = {
    "its weights are not constant": lambda g, x: transposed(g, x, weights=g.unknown(g.w(2, 2, 3, 4))),
    "its channels come first": lambda g, x: transposed(g, x, data_format="NCHW"),
    "into NaN": lambda g, x: transposed(g, x, weights=g.const(np.full((3, 3, 3, 4), np.inf))),
    "its blocks are not square": lambda g, x: transposed(g, x, strides=(2, 1)),
    "it is dilated": lambda g, x: transposed(g, x, dilations=[1, 2, 2, 1]),
    "smaller than a block": lambda g, x: transposed(g, x, 2, 3),
    "its output has a border": lambda g, x: transposed(g, x, 3, padding="VALID", fewer=-1),
    "channels are not proven": lambda g, x: transposed(g, g.claim(x, ANY_IMAGE)),
    "mostly zeros": lambda g, x: transposed(g, x, 5, 4),
}


@pytest.mark.parametrize("reason", GUARDS)
def test_guards(reason):
    assert_declines(transposed_as_convolutions, GUARDS[reason], ANY_IMAGE, reason=reason, runs=False)


def spread(g, x, out=12):
    return g.DepthToSpace(g.conv(x, out=out), block_size=2)


def test_what_follows_moves_before_the_blocks_are_spread():
    def inspect(draft):
        assert draft.fetches[0].producer.op == "DepthToSpace"

    def build(g, x):
        return g.Relu(1.0 - g.BiasAdd(spread(g, x), g.w(3)) * g.w(1, 1, 3))

    assert_rewrites(delay_depth_to_space, build, inspect=inspect)


MOVING_GUARDS = {
    "its input has other uses": lambda g, x: [y := spread(g, x), g.Relu(y)],
    "its channels come first": lambda g, x: g.BiasAdd(spread(g, x, 64), g.w(16), data_format="NCHW"),
    "a constant is not one for each channel": lambda g, x: spread(g, x) * g.w(16, 1),
}


@pytest.mark.parametrize("reason", MOVING_GUARDS)
def test_guards_on_moving(reason):
    assert_declines(delay_depth_to_space, MOVING_GUARDS[reason], reason=reason, runs=False)
