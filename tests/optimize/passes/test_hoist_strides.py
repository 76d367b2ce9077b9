import numpy as np
import pytest

from aiotf._optimize.onednn import onednn_is_on
from aiotf._optimize.passes.check_sizes import check_sizes
from aiotf._optimize.passes.hoist_strides import hoist_strides
from tests.support.passes import ANY_IMAGE, IMAGE, assert_declines, assert_rewrites, rewritten


def block(g, x, size=3):
    return g.Relu(x + g.BiasAdd(g.conv(g.Relu(g.conv(x, size)), 1), g.w(4)))


def halved(g, x, **attrs):
    return g.conv(x, 1, **{"strides": 2, **attrs})


def two_readers(g, x):
    x = block(g, x)
    return halved(g, x) + halved(g, x, padding="VALID")


def after_a_projection(g, x):
    return halved(g, block(g, g.Relu(halved(g, x) + g.conv(halved(g, x)))), strides=[3, 2])


@pytest.mark.parametrize(
    ("build", "shape"),
    [(two_readers, IMAGE), (lambda g, x: halved(g, block(g, x, 2)), ANY_IMAGE), (after_a_projection, ANY_IMAGE)],
)
def test_the_stride_moves_into_the_block(build, shape):
    def inspect(draft):
        (convolution,) = (node for node in draft.nodes() if node.attr("padding") == "EXPLICIT")
        assert convolution.attr("strides")[2] == 2

    assert_rewrites(hoist_strides, build, shape, left="AvgPool", inspect=inspect)


def test_maps_of_7_and_8_pixels_are_still_refused():
    def build(g, x, y):
        return halved(g, g.Relu(x + y))

    inputs = [[np.ones((1, 8, 8, 4)), np.ones((1, size, size, 4))] for size in (8, 7, 1)]
    assert_declines(hoist_strides, build, ANY_IMAGE, ANY_IMAGE, inputs=inputs, reason="of one size", left="AddV2")


def test_an_image_smaller_than_the_window_is_still_refused():
    if onednn_is_on():
        pytest.skip("with oneDNN, the plain graph answers such an image with unwritten memory")

    def build(g, x):
        return halved(g, g.Relu(g.conv(x, 5, padding="VALID")))

    inputs = [np.ones((1, size, size, 4)) for size in (5, 4, 3)]
    assert rewritten([hoist_strides, check_sizes], build, ANY_IMAGE, inputs=inputs).fell_back == [False, True, True]


def read_by(reader):
    def build(g, x):
        y = g.Relu(x)
        return halved(g, y), reader(g, y)

    return build


EXPLICIT = {"padding": "EXPLICIT", "explicit_paddings": [0, 0, 1, 0, 1, 0, 0, 0]}
GUARDS = {
    "needs every pixel": read_by(lambda g, y: g.conv(y, 3, strides=2)),
    "different strides": read_by(lambda g, y: halved(g, y, strides=3)),
    "no plain convolution": read_by(lambda g, y: g.depthwise(y, size=1, strides=2)),
    "has its channels first": lambda g, x: g.Conv2D(
        g.Relu(x), g.w(1, 1, 8, 4), strides=[1, 1, 2, 1], padding="SAME", data_format="NCHW"
    ),
    "explicit padding": lambda g, x: halved(g, g.Relu(x), **EXPLICIT),
    "not constant": lambda g, x: halved(g, g.Relu(x), weights=g.unknown(g.w(1, 1, 4, 4))),
    "is not an image": lambda g, x: halved(g, g.Reshape(g.Mean(x, [0, 1, 2]), [1, 1, 1, 4]) + g.Mean(x, 0)),
    "its channels come first": lambda g, x: halved(g, g.BiasAdd(x, g.w(8), data_format="NCHW")),
}


@pytest.mark.parametrize("reason", GUARDS)
def test_guards(reason):
    assert_declines(hoist_strides, GUARDS[reason], reason=reason)


def fetched_too(g, x):
    y = g.conv(x)
    return halved(g, g.Relu(y)), y


STOPS = {
    "is dilated": lambda g, x: halved(g, g.Relu(g.conv(x, dilations=[1, 2, 2, 1]))),
    "has a stride already": lambda g, x: halved(g, g.Relu(g.conv(x, strides=2))),
    "needs all of its pixels": fetched_too,
}


@pytest.mark.parametrize("reason", STOPS)
def test_the_stride_stops_before_a_convolution_that_cannot_take_it(reason):
    outcome = assert_declines(hoist_strides, STOPS[reason], reason=reason, left="Conv2D")
    assert (outcome.after["AvgPool"], outcome.after["Conv2D"]) == (1, 2)
