import pytest

from aiotf._optimize.passes.fold_constants import fold_constants
from tests.support.passes import ROW, assert_declines, assert_rewrites


def test_arithmetic_on_weights_gives_the_same_bits():
    def build(g, x):
        variance = g.Maximum(g.Square(g.w(1000)) / g.w(1000, low=0.5), g.Cast(g.const(0, "int32"), DstT="float32"))
        return -x, g.Rsqrt(variance + 1e-3) - g.Sqrt(variance) * -g.Reciprocal(g.w(1000, low=0.5))

    assert_rewrites(fold_constants, build, ROW, gone="Rsqrt Sqrt Maximum Square RealDiv Cast Reciprocal", share=0)


def test_weights_are_laid_out_once():
    def build(g, x):
        return x + g.Squeeze(g.ExpandDims(g.Reshape(g.Transpose(g.w(2, 3), [1, 0]), [1, 6]), 0), squeeze_dims=[1])

    assert_rewrites(fold_constants, build, ROW, gone="Squeeze ExpandDims Reshape Transpose", share=0)


GUARDS = {
    "a type that is not read": lambda g, x: g.Cast(g.const([1, 2], "uint8"), DstT="float32"),
    "waits for another node": lambda g, x: g.Neg(g.w(6), control_inputs=[g.assertion(x)]),
    "not float32": lambda g, x: g.Cast(g.w(6), DstT="int32"),
    "larger than its operands": lambda g, x: g.w(6, 1) * g.w(6),
}


@pytest.mark.parametrize("reason", GUARDS)
def test_guards(reason):
    assert_declines(fold_constants, GUARDS[reason], ROW, reason=reason)


def test_shapes_that_do_not_fit_are_left_for_the_run_to_report():
    def build(g, x):
        return g.Reshape(g.w(5), g.unknown(g.const([2, 3], "int32")))

    def make_constant(draft):
        shape = draft.fetches[0].producer.inputs[1]
        draft.replace(shape, draft.constant([2, 3]))

    assert_declines([make_constant, fold_constants], build, ROW, reason="do not fit", runs=False)


def test_weights_are_cut_and_joined():
    def build(g, x):
        left, right = g.Split(1, g.w(6, 8), num_split=2)
        backwards = g.StridedSlice(left, [5, -1], [2, 0], [1, -2], begin_mask=1, end_mask=1)
        return g.MatMul(x, g.ConcatV2([right, backwards], -1))

    assert_rewrites(fold_constants, build, (None, 6), gone="Split StridedSlice ConcatV2")


def test_a_slice_that_drops_an_axis_is_left_alone():
    def build(g, x):
        return x + g.Sum(g.StridedSlice(g.w(2, 6), [1], [2], [1], shrink_axis_mask=1), 0)

    assert_declines(fold_constants, build, (None, 6), reason="it moves axes")
