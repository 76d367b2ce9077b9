import numpy as np
import pytest

from aiotf._optimize.passes.layer_norms import shorten_layer_norms
from tests.support.passes import ROW, SEQUENCE, assert_declines, assert_rewrites, rewritten


def scaling_first(g, x, gamma=None, axis=-1):
    """As `tf.nn.moments` and `tf.nn.batch_normalization`."""
    mean = g.Mean(x, axis, keep_dims=True)
    variance = g.Mean(g.SquaredDifference(x, mean), axis, keep_dims=True)
    scale = g.Rsqrt(variance + 1e-12) * (g.w(6) if gamma is None else gamma)
    return x * scale + (g.w(6) - mean * scale)


def centring_first(g, x):
    centred = x - g.Mean(x, 2, keep_dims=True)
    shift = g.Mean(centred, 2, keep_dims=True)
    variance = g.Maximum(g.Mean(g.Square(centred), 2, keep_dims=True) - g.Square(shift), 0.0)
    return centred * (g.Rsqrt(variance + 1e-3) * g.w(1, 1, 6)) + g.w(1, 1, 6)


@pytest.mark.parametrize(("build", "gone"), [(scaling_first, "SquaredDifference"), (centring_first, "Maximum")])
def test_a_layer_norm_is_shortened(build, gone):
    assert_rewrites(shorten_layer_norms, build, SEQUENCE, gone=gone, left="BiasAdd")


def test_a_nearly_constant_row_is_rounded_as_in_the_saved_model():
    row = np.random.default_rng(0).normal(size=(1, 6))
    outcome = assert_rewrites(
        shorten_layer_norms, scaling_first, ROW, inputs=[row + 50, row * 0, row + 1e4, row * 0 + 1]
    )
    assert outcome.fell_back == [False, False, True, True]


def loses_digits(g, x):
    mean = g.Mean(x, 2, keep_dims=True)
    variance = g.Mean(g.Square(x), 2, keep_dims=True) - g.Square(mean)
    return (x - mean) * (g.Rsqrt(variance + 0.1) * g.w(6)) + g.w(6)


@pytest.mark.parametrize("build", [loses_digits, lambda g, x: scaling_first(g, x, axis=1)])
def test_other_formulas_are_not_taken_for_one(build):
    assert not rewritten(shorten_layer_norms, build, (None, 6, 6)).changed_by


GUARDS = {
    "not proven to have rows": lambda g, x: scaling_first(g, g.Sum(x, [0, 1])),
    "not constant": lambda g, x: scaling_first(g, x, g.unknown(g.w(6))),
    "add an axis": lambda g, x: scaling_first(g, x, g.w(1, 1, 1, 6)),
    "not one for each channel": lambda g, x: scaling_first(g, x, g.w(6, 1)),
}


@pytest.mark.parametrize("reason", GUARDS)
def test_guards(reason):
    assert_declines(shorten_layer_norms, GUARDS[reason], (None, 6, 6), reason=reason)
