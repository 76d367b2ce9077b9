import pytest

from aiotf._optimize.passes.widen_constants import widen_constants
from tests.support.passes import ANY_IMAGE, IMAGE, assert_declines, assert_rewrites


def test_the_constant_spans_a_row_and_the_bits_stay():
    def inspect(draft):
        assert draft.fetches[0].producer.inputs[1].shape == (8, 4)

    assert_rewrites(widen_constants, lambda g, x: (x - g.w(4)) / g.w(1, 1, 1, 4, low=0.5), inspect=inspect, share=1e-6)


@pytest.mark.parametrize(
    ("reason", "build", "shape"),
    [
        ("not one for each channel", lambda g, x: x - g.w(4, 1), (None, 8, 4, 4)),
        ("not one for each channel", lambda g, x: x - g.w(1, 1, 1, 1, 4), IMAGE),
        ("its width is not proven", lambda g, x: x - g.w(4), ANY_IMAGE),
    ],
)
def test_guards(reason, build, shape):
    assert_declines(widen_constants, build, shape, reason=reason)
