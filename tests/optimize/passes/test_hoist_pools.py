import pytest

from aiotf._optimize.passes.check_sizes import check_sizes
from aiotf._optimize.passes.hoist_pools import hoist_pools
from tests.support.passes import ANY_IMAGE, assert_declines, assert_rewrites, random_inputs


def pool(g, x, window=2, padding="VALID"):
    return g.AvgPool(x, ksize=[1, window, window, 1], strides=[1, 2, 2, 1], padding=padding)


@pytest.mark.parametrize("options", [(2, "VALID"), (3, "SAME")])
def test_the_pool_comes_first(options):
    def inspect(draft):
        assert draft.fetches[0].producer.op == "Conv2D"

    def build(g, x):
        return pool(g, g.conv(x, 1, 6), *options)

    # A VALID pool leaves nothing of the first image, and oneDNN's convolution of nothing has the wrong shape.
    images = random_inputs([ANY_IMAGE])
    outcome = assert_rewrites([hoist_pools, check_sizes], build, ANY_IMAGE, inputs=images, inspect=inspect)
    assert outcome.fell_back == [options[1] == "VALID", False, False]


GUARDS = {
    "its weights are not constant": lambda g, x: pool(g, g.conv(x, weights=g.unknown(g.w(1, 1, 4, 4)))),
    "other uses": lambda g, x: [y := g.conv(x, 1), pool(g, y)],
    "its channels come first": lambda g, x: pool(g, g.conv(x, weights=g.w(1, 1, 8, 4), data_format="NCHW")),
    "mixes pixels": lambda g, x: pool(g, g.conv(x)),
    "skips pixels": lambda g, x: pool(g, g.conv(x, 1, strides=2)),
    "adds pixels": lambda g, x: pool(g, g.conv(x, 1, padding="EXPLICIT", explicit_paddings=[0, 0, 1, 1, 1, 1, 0, 0])),
}


@pytest.mark.parametrize("reason", GUARDS)
def test_guards(reason):
    assert_declines(hoist_pools, GUARDS[reason], reason=reason, runs=False)
