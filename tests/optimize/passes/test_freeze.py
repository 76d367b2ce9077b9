import numpy as np
import pytest

from aiotf._optimize.passes.freeze import freezing
from tests.support.passes import ROW, assert_declines, assert_rewrites

WEIGHTS = np.arange(30, dtype=np.float32).reshape(6, 5)
freeze = freezing({"trained"}, lambda names: [WEIGHTS for _ in names])


def read(g, name="w", dtype="float32", **options):
    return g.ReadVariableOp(g.variable(WEIGHTS, name, dtype), dtype=dtype, **options)


def reference_variable(g):
    variable = g.VariableV2(shape=WEIGHTS.shape, dtype="float32")
    g.initializers.append(g.Assign(variable, WEIGHTS).op)
    return g.Identity(variable)


@pytest.mark.parametrize(("weights", "gone"), [(read, "ReadVariableOp"), (reference_variable, "VariableV2")])
def test_a_variable_becomes_a_constant(weights, gone):
    assert_rewrites(freeze, lambda g, x: g.MatMul(x, weights(g)), ROW, gone=gone)


def test_what_a_read_waits_for_still_runs():
    def build(g, x):
        return g.MatMul(x, read(g, control_inputs=[g.assertion(x)]))

    assert assert_rewrites(freeze, build, ROW, inputs=[np.ones((1, 6)), np.full((1, 6), 200)]).fell_back == [0, 1]


GUARDS = {
    "not float32": lambda g, x: g.MatMul(x, g.Cast(read(g, dtype="float64"), DstT="float32")),
    "a signature writes it": lambda g, x: g.MatMul(x, read(g, "trained")),
    "only looked up": lambda g, x: g.GatherV2(g.Identity(read(g)), g.ArgMax(x, 1), 0),
}


@pytest.mark.parametrize("reason", GUARDS)
def test_guards(reason):
    assert_declines(freeze, GUARDS[reason], ROW, reason=reason)
