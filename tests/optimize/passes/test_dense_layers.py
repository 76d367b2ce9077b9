import numpy as np
import pytest

from aiotf._optimize.passes.dense_layers import dense_layers_as_matmuls
from tests.support.passes import SEQUENCE, assert_declines, assert_rewrites


def projections(g, x):
    heads = g.Einsum([x, g.w(6, 2, 3)], equation="abc,cde->abde")
    merged = g.Einsum([heads, g.w(2, 3, 6)], equation="abcd,cde->abe")
    return g.BatchMatMulV2(g.Einsum([merged, g.w(6, 5)], equation="...a,ab->...b"), g.w(4, 5), adj_y=True)


def test_projections_become_matmuls_with_proven_shapes():
    def inspect(draft):
        assert [node.output.shape for node in draft.nodes() if node.op == "MatMul"][-1] == (None, 4)
        assert draft.fetches[0].shape == (None, None, 4)

    assert_rewrites(dense_layers_as_matmuls, projections, SEQUENCE, gone="Einsum BatchMatMulV2", inspect=inspect)


def test_sizes_that_are_not_proven_are_checked_in_the_run():
    def build(g, x):
        return g.Einsum([x, g.w(2, 3, 6)], equation="acd,cde->ae")

    inputs = [np.ones((1, 2, 3)), np.ones((0, 2, 3)), np.ones((1, 3, 2))]
    outcome = assert_rewrites(dense_layers_as_matmuls, build, (None, None, None), inputs=inputs)
    assert outcome.fell_back == [False, False, True]


def shared(g, x):
    weights = g.w(6, 6)
    return g.BatchMatMulV2(g.BatchMatMulV2(x, weights), weights)


GUARDS = {
    "not constant": lambda g, x: g.BatchMatMulV2(x, g.unknown(g.w(6, 5))),
    "are shared": shared,
    "are empty": lambda g, x: g.BatchMatMulV2(x, g.w(6, 0)),
    "not a dense layer's": lambda g, x: g.Einsum([x, g.w(6, 6)], equation="abc,bc->abc"),
    "repeats a label": lambda g, x: g.Einsum([x, g.w(6, 6)], equation="abc,cb->abb"),
    "a matrix of weights for each row": lambda g, x: g.BatchMatMulV2(x, g.w(1, 6, 5)),
    "is transposed": lambda g, x: g.BatchMatMulV2(x, g.w(6, 5), adj_x=True),
    "rank is not proven": lambda g, x: g.BatchMatMulV2(g.claim(x, x.shape), g.w(6, 5)),
}


@pytest.mark.parametrize("reason", GUARDS)
def test_guards(reason):
    assert_declines(dense_layers_as_matmuls, GUARDS[reason], (None, 6, 6), reason=reason)
