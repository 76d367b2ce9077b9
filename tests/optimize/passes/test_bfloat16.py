"""TensorFlow has slow bfloat16 kernels for every CPU, so the pass is tested where `precision=` would not use it."""

import numpy as np
import pytest

import aiotf
from aiotf._optimize.passes.bfloat16 import _rounded_bits, use_bfloat16
from aiotf._optimize.passes.check_sizes import check_sizes
from tests.support.passes import ANY_IMAGE, IMAGE, ROW, assert_declines, assert_rewrites, rewritten


def narrow_ops(build, shape, **options):
    found = []

    def inspect(draft):
        assert all(fetch.dtype != aiotf.DType.bfloat16 for fetch in draft.fetches)
        found.extend(node.op for node in draft.nodes() if node.attr("T") == aiotf.DType.bfloat16)

    return found, rewritten(use_bfloat16, build, shape, share=0.05, inspect=inspect, **options)


def layers(g, x):
    hidden = g.Reshape(g.Relu(g.BiasAdd(g.dense(x, 600), g.w(600))), [-1, 300])
    return g.Softmax(g.dense(g.ConcatV2([hidden, hidden], 1)) * 0.01), g.Shape(hidden)


def test_products_and_what_follows_them_are_narrowed_between_two_casts():
    narrow, outcome = narrow_ops(layers, ROW)
    assert sorted(narrow) == ["BiasAdd", "ConcatV2", "MatMul", "MatMul", "Mul", "Relu", "Reshape", "Shape"]
    assert outcome.after["Cast"] == 2


def test_answers_move_by_more_than_float32_rounding():
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        assert_rewrites(use_bfloat16, lambda g, x: g.dense(x), ROW, share=1e-5)


def test_an_input_of_two_products_is_cast_once():
    assert narrow_ops(lambda g, x: g.dense(x) + g.dense(x), ROW)[1].after["Cast"] == 2


def test_a_residual_keeps_its_precision():
    narrow, outcome = narrow_ops(lambda g, x: g.dense(x, 6) + x, ROW)
    assert narrow == ["MatMul"]
    assert "an operand is in float32" in outcome.reasons


def test_arithmetic_on_constants_keeps_its_precision():
    assert_declines(use_bfloat16, lambda g, x: x + g.w(6) * g.w(6), ROW, reason="its operands are constant")


def test_channels_first_is_left_alone():
    def build(g, x):
        return g.conv(x, weights=g.w(3, 3, 8, 4), data_format="NCHW")

    assert_declines(use_bfloat16, build, IMAGE, reason="its channels come first")


def test_a_layer_in_a_tf1_loop_is_left_alone_and_one_after_it_is_not():
    """A check of its sizes would need constants inside the loop."""

    def build(g, x):
        def enter(value, is_constant=True):
            return g.Enter(value, frame_name="loop", is_constant=is_constant)

        inside = g.conv(enter(x, False), weights=enter(g.w(1, 1, 4, 4)))
        return g.conv(g.Exit(inside), weights=g.w(1, 1, 4, 4))

    outcome = assert_rewrites([use_bfloat16, check_sizes], build, ANY_IMAGE, share=0.05)
    assert (outcome.after["Cast"], "in a TF1 loop" in outcome.reasons) == (2, True)


def test_weights_are_rounded_as_ml_dtypes_does():
    bits = np.random.default_rng(0).integers(0, 2**32, 20_000, np.uint32)
    bits[:1000] = bits[:1000] & 0xFFFF0000 | 0x8000  # ties
    values = np.concatenate([bits.view(np.float32), np.float32([np.inf, -np.inf, 3.4e38, 0, -0.0])])
    with np.errstate(all="ignore"):
        expected = values.astype(aiotf.DType.bfloat16.numpy).astype(np.float32)
    np.testing.assert_array_equal((_rounded_bits(values).astype(np.uint32) << 16).view(np.float32), expected)
