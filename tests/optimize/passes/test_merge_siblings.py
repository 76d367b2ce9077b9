import pytest

from aiotf._optimize.passes.merge_siblings import merge_siblings
from tests.support.passes import ROW, SEQUENCE, assert_declines, assert_rewrites, rewritten


def test_dense_layers_on_one_sequence_become_one():
    def build(g, x):
        first, second, third = (g.dense(g.Reshape(x, [-1, 6]), out) for out in (3, 4, 5))
        return first, g.BiasAdd(second, g.w(4)), g.Softmax(third)

    assert assert_rewrites(merge_siblings, build, SEQUENCE).after["MatMul"] == 1


def test_inputs_that_are_arranged_differently_stay_apart():
    def build(g, x):
        return [g.dense(g.Reshape(g.Transpose(x, order), [-1, 6])) for order in ([0, 1, 2], [1, 0, 2])]

    assert not rewritten(merge_siblings, build, SEQUENCE).changed_by


GUARDS = {
    "transposed": lambda g, x: g.MatMul(x, g.w(6, 6), transpose_b=True),
    "an activation": lambda g, x: g.Relu(g.dense(x)),
}


@pytest.mark.parametrize("reason", GUARDS)
def test_guards(reason):
    assert_declines(merge_siblings, lambda g, x: [GUARDS[reason](g, x) for _ in range(2)], ROW, reason=reason)
