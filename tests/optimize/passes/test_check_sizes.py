import numpy as np
import pytest

from aiotf._optimize.onednn import onednn_is_on, onednn_kernels_pay
from aiotf._optimize.passes.check_sizes import check_sizes
from aiotf._optimize.passes.onednn_kernels import use_onednn_kernels
from tests.support.passes import ANY_IMAGE, ROW, rewritten

PASSES = [use_onednn_kernels, check_sizes]


@pytest.fixture(autouse=True)
def needs_onednn_only_when_named():
    if onednn_is_on() or not onednn_kernels_pay():
        pytest.skip("the plain graph must run on TensorFlow's own kernels, and the other on oneDNN's")


@pytest.mark.parametrize("op", ["Conv2D", "DepthwiseConv2dNative"])
@pytest.mark.parametrize(("padding", "least"), [("SAME", 1), ("VALID", 3)])
def test_small_and_empty_images(op, padding, least):
    shapes = [(1, least, 5, 4), (0, 5, 5, 4), (1, least - 1, 5, 4), (1, 5, least - 1, 4), (1, 0, 0, 4)]
    inputs = list(map(np.ones, shapes))
    outcome = rewritten(PASSES, lambda g, x: g.conv(x, op=op, padding=padding), ANY_IMAGE, inputs=inputs)
    assert outcome.fell_back == [False, True, True, True, True]


def test_a_dilated_window_is_wider():
    def build(g, x):
        return g.conv(x, padding="VALID", dilations=[1, 2, 2, 1])

    assert rewritten(PASSES, build, ANY_IMAGE, inputs=[np.ones((1, n, n, 4)) for n in (5, 4)]).fell_back == [0, 1]


def test_a_tensor_that_becomes_empty_inside_the_model():
    def build(g, x):
        return g.dense(g.GatherNd(g.dense(x), g.Where(g.Sum(x, 1) > 0.0)))

    assert rewritten(PASSES, build, ROW, inputs=[np.ones((2, 6)), -np.ones((2, 6))]).fell_back == [False, True]


def test_a_pool_may_leave_nothing():
    def build(g, x):
        return g.conv(g.MaxPool(g.conv(x), ksize=[1, 2, 2, 1], strides=[1, 2, 2, 1], padding="VALID"))

    assert rewritten(PASSES, build, ANY_IMAGE, inputs=[np.ones((1, n, n, 4)) for n in (2, 1)]).fell_back == [0, 1]


def test_one_check_serves_a_chain():
    assert rewritten(PASSES, lambda g, x: g.conv(g.Tanh(g.conv(x, padding="VALID")) * 2.0)).after["Assert"] == 1


def test_an_empty_cache_is_no_reason_to_fall_back():
    def build(g, x, cache):
        return g.dense(g.ConcatV2([cache, g.dense(x, 6)], 0))

    outcome = rewritten(PASSES, build, ROW, ROW, inputs=[[np.ones((1, 6)), np.ones((0, 6))]])
    assert outcome.fell_back == [False]
