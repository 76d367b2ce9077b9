import numpy as np
import pytest

from aiotf._optimize.onednn import onednn_kernels_pay
from aiotf._optimize.passes.check_magnitudes import check_magnitudes
from aiotf._optimize.passes.fold_scales import fold_scales
from aiotf._optimize.passes.onednn_kernels import use_onednn_kernels
from tests.support.passes import ROW, rewritten


def run(build, values, shape=ROW):
    passes = [fold_scales, *[use_onednn_kernels] * onednn_kernels_pay(), check_magnitudes]
    inputs = [np.full([size or 2 for size in shape], value) for value in values]
    return rewritten(passes, build, shape, inputs=inputs)


def layer(g, x, activation="Relu", scale=0.5):
    return g.graph.op(activation, g.dense(x, 6) * scale)


def test_feeds_that_are_huge_or_not_finite():
    assert run(layer, [0, 1e9, 3e38, np.inf, np.nan]).fell_back == [False, False, True, True, True]


@pytest.mark.parametrize("source", ["Log", "Sqrt", "Reciprocal"])
def test_a_nan_that_arises_inside(source):
    outcome = run(lambda g, x: layer(g, g.Tanh(g.graph.op(source, g.Relu6(x) - 1.0) * 0.0) + layer(g, x)), [2, 0, 1])
    assert not outcome.fell_back[0]
    assert any(outcome.fell_back)


def test_the_mean_of_no_rows():
    def build(g, x):
        return layer(g, g.Mean(g.GatherNd(layer(g, x), g.Where(g.Sum(x, 1) > 0.0)), 0, keep_dims=True))

    assert run(build, [1, -1]).fell_back == [False, True]


def test_an_overflow_deep_in_a_chain():
    def build(g, x):
        for _ in range(8):
            x = g.Relu(g.MatMul(x, g.w(6, 6, low=0.5)) * 1e4)
        return layer(g, x)

    assert run(build, [1e-30, 1e9]).fell_back == [False, True]


def test_a_bounded_chain_has_one_check():
    def build(g, x):
        for _ in range(30):
            x = layer(g, x, "Relu6", 100.0)
        return x

    assert run(build, []).after["Assert"] == 1
