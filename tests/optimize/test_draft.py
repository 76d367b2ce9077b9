"""The typed graph, and the runner of passes."""

import pytest

from aiotf._optimize.rules import PassFailed, require, rule
from tests.support.passes import IMAGE, ROW, rewritten


def inspected(build, *shapes):
    """Makes a test of a function of the draft."""
    return lambda inspect: lambda: rewritten([], build, *shapes, inspect=inspect) and None


@inspected(lambda g, x: g.Relu(g.claim(x, IMAGE)), (None,) * 4)
def test_a_claim_is_not_a_proof(draft):
    claimed = draft.fetches[0].producer.inputs[0]
    assert (claimed.claim, claimed.shape, draft.fetches[0].shape) == (IMAGE, None, None)


@inspected(lambda g, x: g.graph.while_loop(lambda y: g.Size(y) < 0, lambda y: [-y], [x]), ROW)
def test_the_shapes_that_a_loop_states_are_not_proven(draft):
    assert draft.fetches[0].shape is None


@inspected(lambda g, x: -x, IMAGE)
def test_new_nodes_have_shapes(draft):
    pooled = draft.add("MaxPool", draft.feeds[0], ksize=[1, 2, 2, 1], strides=[1, 2, 2, 1], padding="VALID")
    halves = draft.add_node("Split", 3, draft.add("ConcatV2", pooled, pooled, pooled, 3), num_split=2).outputs
    assert [half.shape for half in halves] == [(None, 4, 4, 6)] * 2


@inspected(lambda g, x: g.Relu(g.claim(x, ROW) * g.Abs(x)), ROW)
def test_an_edit_keeps_users_and_shapes_true(draft):
    (x,), product = draft.feeds, draft.fetches[0].producer.inputs[0].producer
    hidden = product.inputs[0]
    assert draft.fetches[0].shape is None
    draft.replace(hidden, x)
    draft.sweep()
    draft.check()
    assert sorted(user.op for user in x.users) == ["Abs", "Mul"]
    assert hidden.producer not in draft
    assert draft.fetches[0].shape == ROW


def makes_a_cycle(draft):
    draft.replace(draft.feeds[0], draft.add("Abs", draft.feeds[0]))


def mixes_types(draft):
    draft.replace(draft.feeds[0], draft.constant(1))


def forgets_a_user(draft):
    draft.feeds[0].users.clear()


@pytest.mark.parametrize("broken", [makes_a_cycle, mixes_types, forgets_a_user])
def test_a_pass_that_breaks_the_graph_is_named(broken):
    with pytest.raises(PassFailed, match=broken.__name__) as failure:
        rewritten(broken, lambda g, x: -x)
    assert isinstance(failure.value.__cause__, AssertionError)


def test_a_rule_that_declines_says_why_and_leaves_nothing_behind():
    @rule("Neg")
    def hesitate(draft, node):
        draft.add("Abs", node.output)
        require(False, "it is Tuesday")

    outcome = rewritten(hesitate, lambda g, x: g.Neg(x, name="layer"))
    assert outcome.reasons == "hesitate left Neg 'layer' alone, since it is Tuesday."
    assert not outcome.changed_by
