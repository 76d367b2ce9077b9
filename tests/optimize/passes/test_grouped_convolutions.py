import pytest

from aiotf._optimize.passes.fold_scales import fold_scales
from aiotf._optimize.passes.grouped_convolutions import groups_as_depthwise, keep_groups_unfused
from tests.support.passes import ANY_IMAGE, assert_declines, assert_rewrites, rewritten


def grouped(g, x, inputs=1, out=4, **attrs):
    return g.conv(x, **{"weights": g.w(3, 3, inputs, out), **attrs})


@pytest.mark.parametrize("options", [{}, {"out": 12}, {"strides": 2}])
def test_a_group_for_each_channel_is_depthwise(options):
    assert_rewrites(groups_as_depthwise, lambda g, x: grouped(g, x, **options), ANY_IMAGE, gone="Conv2D")


GUARDS = {
    "its weights are not constant": lambda g, x: grouped(g, x, weights=g.Sin(g.w(3, 3, 1, 4))),
    "its channels come first": lambda g, x: grouped(g, x, out=8, data_format="NCHW"),
    "one stride for both axes": lambda g, x: grouped(g, x, strides=(1, 2)),
    "ignores dilation": lambda g, x: grouped(g, x, dilations=[1, 2, 2, 1]),
}


@pytest.mark.parametrize("reason", GUARDS)
def test_guards(reason):
    assert_declines(groups_as_depthwise, GUARDS[reason], reason=reason, runs=False)


def test_a_scale_is_folded_into_groups_that_tensorflow_can_still_run():
    passes = [fold_scales, keep_groups_unfused]
    assert_rewrites(passes, lambda g, x: g.Relu(grouped(g, x, 2) * g.w(4) + g.w(4)), gone="Mul")


def test_a_bias_that_followed_a_compiled_call_is_kept_apart():
    def build(g, x):
        return g.BiasAdd(grouped(g, x, 2), g.w(4))

    assert_rewrites(keep_groups_unfused, build, gone="BiasAdd", runs=False)
    assert not rewritten(keep_groups_unfused, lambda g, x: g.BiasAdd(g.conv(x), g.w(4))).changed_by
