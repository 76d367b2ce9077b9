import pytest

from aiotf._optimize.passes.delay_reshapes import delay_reshapes
from tests.support.passes import ROW, SEQUENCE, assert_declines, assert_rewrites


def heads(g, x):
    return g.Reshape(g.dense(x, 6), [-1, 2, 3])


def gated(g, x):
    y = heads(g, x) + g.w(2, 3)
    return y * g.Sigmoid(y * g.w(3)) * 0.5


def one_dimension(g, x):
    return g.Relu(g.Squeeze(g.conv(g.ExpandDims(x, 1)), squeeze_dims=[1]) + g.w(1, 1, 4))


@pytest.mark.parametrize(("build", "shape", "last"), [(gated, ROW, "Reshape"), (one_dimension, SEQUENCE, "Squeeze")])
def test_the_reshape_comes_last(build, shape, last):
    def inspect(draft):
        assert draft.fetches[0].producer.op == last

    assert assert_rewrites(delay_reshapes, build, shape, inspect=inspect).after[last] == 1


def of_two_products(g, x):
    shape = g.const([-1, 2, 3], "int32")
    return g.Reshape(g.dense(x, 6), shape) + g.Reshape(g.dense(g.Sum(x, 0, keep_dims=True) + x, 6), shape)


def reshaped_twice(g, x):
    y = g.dense(x, 6)
    return g.Reshape(y, [-1, 1, 6]) + g.Reshape(y, [-1, 6, 1])


GUARDS = {
    "its channels come first": lambda g, x: g.BiasAdd(g.Reshape(g.dense(x, 9), [-1, 3, 3]), g.w(3), data_format="NCHW"),
    "different products": of_two_products,
    "reshaped differently": reshaped_twice,
    "does not come from one product": lambda g, x: g.Relu(g.Reshape(x, [-1, 2, 3])),
    "do not become the last axes": lambda g, x: g.Reshape(g.dense(x, 6), [2, -1, 3]) + g.w(3),
    "adds an axis": lambda g, x: heads(g, x) + g.w(1, 1, 1, 3),
    "varies along another axis": lambda g, x: g.Reshape(g.dense(x, 6), [-1, 1, 6]) + g.w(2, 6),
    "widens it": lambda g, x: g.Reshape(g.dense(x, 6), [-1, 6, 1]) + g.w(4),
}


@pytest.mark.parametrize("reason", GUARDS)
def test_guards(reason):
    assert_declines(delay_reshapes, GUARDS[reason], ROW, reason=reason)
