import numpy as np

from aiotf._optimize.passes.check_claims import check_claims
from aiotf._optimize.passes.fold_scales import fold_scales
from tests.support.passes import IMAGE, ROW, assert_declines, assert_rewrites, rewritten


def test_claimed_channels_are_checked_once_and_then_relied_on():
    def build(g, x):
        return g.conv(g.claim(g.Abs(g.claim(x, IMAGE)), IMAGE), weights=g.w(3, 3, 4, 4)) * g.w(4)

    inputs = [np.ones((1, 8, 8, 4)), np.ones((1, 5, 5, 4)), np.ones((1, 8, 8, 8))]  # the last is a grouped convolution
    outcome = assert_rewrites([check_claims, fold_scales], build, (None,) * 4, gone="Mul", inputs=inputs)
    assert outcome.fell_back == [False, False, True]


def test_what_is_proven_is_not_checked():
    assert not rewritten(check_claims, lambda g, x: g.Relu(g.conv(x))).changed_by


def test_no_check_comes_between_the_nodes_of_tf1_control_flow():
    def build(g, x):
        skipped, taken = g.Switch(x, g.Size(x) > 6, _output_shapes=[ROW, ROW])
        return g.Merge([skipped, taken])[0]

    assert_declines(check_claims, build, (None, None), reason="TF1 loop or branch", runs=False)
