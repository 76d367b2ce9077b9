import math

import pytest

from aiotf._optimize.onednn import onednn_kernels_pay
from aiotf._optimize.passes.onednn_kernels import use_onednn_kernels
from tests.support.passes import IMAGE, ROW, assert_declines, assert_rewrites


@pytest.fixture(autouse=True)
def needs_onednn():
    if not onednn_kernels_pay():
        pytest.skip("this machine does not run oneDNN's kernels")


def swish(g, y):
    return y * g.Sigmoid(y)


def hard_swish(g, y):
    return y * (g.Relu6(y + 3.0) * (1 / 6))


def gelu(g, y):
    return y * 0.5 * (1.0 + g.Erf(y / math.sqrt(2)))


def gelu_by_erfc(g, y):
    return y * 0.5 * g.Erfc(-y * (1 / math.sqrt(2)))


def approximate_gelu(g, y):
    return y * 0.5 * (1.0 + g.Tanh(math.sqrt(2 / math.pi) * (y + 0.044715 * g.Pow(y, 3.0))))


FUSED = [
    (lambda g, x: g.Relu6(g.BiasAdd(g.conv(x, out=300, padding="VALID"), g.w(300))), IMAGE),
    (lambda g, x: g.LeakyRelu(g.conv(x, strides=2), alpha=0.3), IMAGE),
    (lambda g, x: swish(g, g.conv(x, dilations=[1, 2, 2, 1])), IMAGE),
    (lambda g, x: hard_swish(g, g.depthwise(hard_swish(g, g.conv(x)), out=2)), IMAGE),
    (lambda g, x: swish(g, g.depthwise(g.LeakyRelu(g.depthwise(x, strides=2)), padding="VALID", size=2)), IMAGE),
    (lambda g, x: g.Elu(g.MatMul(g.Relu(g.BiasAdd(g.dense(x), g.w(5))), g.w(7, 5), transpose_b=True)), ROW),
    (lambda g, x: approximate_gelu(g, g.dense(gelu_by_erfc(g, g.dense(gelu(g, g.dense(x)))))), ROW),
]


@pytest.mark.parametrize(("build", "shape"), FUSED)
def test_a_layer_becomes_one_kernel(build, shape):
    after = assert_rewrites(use_onednn_kernels, build, shape).after
    assert all(op.startswith("_Mkl") for op in after.keys() - {"Const", "Placeholder"})


def test_a_depthwise_layer_that_multiplies_its_channels_keeps_its_kernel():
    assert_rewrites(use_onednn_kernels, lambda g, x: swish(g, g.depthwise(x, out=2)), left="Sigmoid")


def test_a_residual_sum_stays_outside():
    assert_rewrites(use_onednn_kernels, lambda g, x: g.Relu(g.conv(x) + x), left="AddV2 Relu")


def test_an_activation_whose_input_is_fetched_stays_outside():
    def build(g, x):
        y = g.conv(x)
        return g.Relu(y), -y

    assert_declines(use_onednn_kernels, build, reason="needs the activation's input", left="Relu")


def test_a_transposed_input_is_left_alone():
    def build(g, x):
        return g.MatMul(x, g.w(6, 5), transpose_a=True)

    assert_declines(use_onednn_kernels, build, (6, None), reason="its input is transposed")
