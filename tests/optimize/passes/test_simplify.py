import numpy as np

from aiotf._optimize.passes.simplify import simplify
from tests.support.passes import ROW, assert_declines, assert_rewrites


def test_what_only_passes_a_tensor_on_goes():
    def build(g, x):
        weights = g.ReadVariableOp(g.variable(np.ones(6), "w"), dtype="float32")
        y, z = g.IdentityN([g.StopGradient(x), weights], control_inputs=[g.NoOp(control_inputs=[weights.op])])
        return g.Identity(y * z)

    assert_rewrites(simplify, build, ROW, gone="Identity IdentityN StopGradient NoOp")


def test_a_seed_is_still_read_before_it_is_moved_on():
    def build(g, x):
        seed = g.variable(0, "seed", "int64")
        read = g.ReadVariableOp(seed, dtype="int64")
        return g.Identity(x, control_inputs=[g.AssignVariableOp(seed, g.const(1, "int64"), control_inputs=[read.op])])

    assert_declines(simplify, build, ROW, reason="waits for another node")


def test_an_identity_that_waits_for_an_assertion_stays():
    assert_declines(simplify, lambda g, x: g.Identity(x, control_inputs=[g.assertion(x)]), ROW, reason="waits for")


def test_an_identity_that_stands_for_a_branch_stays():
    def build(g, x):
        skipped, taken = map(g.Identity, g.Switch(x, g.Size(x) > 6))
        return g.Merge([-skipped, taken])[0]

    assert_declines(simplify, build, ROW, reason="follows a branch")
