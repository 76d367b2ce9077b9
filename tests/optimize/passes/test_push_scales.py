import pytest

from aiotf._optimize.passes.push_scales import push_scales
from tests.support.passes import ANY_IMAGE, assert_declines, assert_rewrites


def normalized(g, x, scale=None, offset=None):
    return g.Relu(x * (g.w(4, low=0.1) if scale is None else scale) + (g.w(4) if offset is None else offset))


def test_the_scale_goes_into_the_weights():
    assert_rewrites(push_scales, lambda g, x: g.conv(normalized(g, x), out=6), ANY_IMAGE, gone="Mul")


GUARDS = {
    "its offset is not constant": lambda g, x: g.conv(normalized(g, x, offset=g.Sin(g.w(4)))),
    "cancels large inputs": lambda g, x: g.conv(normalized(g, x + 1e5, g.const([0.3] * 4), g.const([-3e4] * 4))),
    "other uses": lambda g, x: [y := normalized(g, x), g.conv(y)],
    "not per channel": lambda g, x: g.conv(normalized(g, x, g.w(8, 1, low=0.1))),
    "a scale is negative": lambda g, x: g.conv(normalized(g, x, g.const([1, -1, 1, 0]))),
}


@pytest.mark.parametrize("reason", GUARDS)
def test_guards(reason):
    assert_declines(push_scales, GUARDS[reason], reason=reason)
