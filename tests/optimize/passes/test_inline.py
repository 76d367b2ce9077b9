import numpy as np
import pytest

from aiotf._optimize.passes.inline import inline_calls
from aiotf._optimize.passes.simplify import simplify
from tests.support.passes import IMAGE, ROW, assert_declines, assert_rewrites


def call(g, build, x, **attrs):
    return g.StatefulPartitionedCall([x], Tout=["float32"], f=g.function(build, ROW), **attrs)


def second_half(g, x):
    return g.Split(1, g.dense(x, 6), num_split=2)[1]


def test_nested_calls_become_one_graph_with_proven_shapes():
    def build(g, x):
        outer = g.function(lambda g, x: -call(g, second_half, x), ROW, name="outer")
        return g.graph.op(outer, x)

    def inspect(draft):
        assert draft.fetches[0].shape == (None, 3)

    assert_rewrites(inline_calls, build, ROW, gone="StatefulPartitionedCall", left="Split", inspect=inspect)


def test_what_a_call_waits_for_and_what_it_asserts_still_run():
    def asserts(g, x):
        return g.Identity(x, control_inputs=[g.assertion(-x)])

    def build(g, x):
        return g.Neg(x, control_inputs=[call(g, asserts, x, control_inputs=[g.assertion(x)]).op])

    inputs = [np.full((1, 6), value) for value in (0, 200, -200)]
    outcome = assert_rewrites([inline_calls, simplify], build, ROW, gone="StatefulPartitionedCall", inputs=inputs)
    assert outcome.fell_back == [False, True, True]


def tf1_branch(g, x):
    skipped, taken = g.Switch(x, g.Size(x) > 6)
    return g.Merge([-skipped, taken * g.w(6)])[0]


def own_table(g, x):
    table = g.HashTableV2(key_dtype="int64", value_dtype="float32", use_node_name_sharing=True)
    return g.LookupTableFindV2(table, g.Cast(x, DstT="int64"), g.const(0))


GUARDS = {
    "the graph has TF1 control flow": lambda g, x: call(g, second_half, tf1_branch(g, x)),
    "its function has TF1 control flow": lambda g, x: call(g, tf1_branch, x),
    "a resource of its own": lambda g, x: call(g, own_table, x),
    "marked to stay whole": lambda g, x: call(g, second_half, x, _noinline=True),
}


@pytest.mark.parametrize("reason", GUARDS)
def test_guards(reason):
    assert_declines(inline_calls, GUARDS[reason], ROW, reason=reason, runs=False)


def test_a_compiled_convolution_is_inlined():
    def build(g, x):
        function = g.function(lambda g, x: g.conv(x, weights=g.w(3, 3, 1, 4)), IMAGE)
        return g.PartitionedCall([x], Tout=["float32"], f=function, _XlaMustCompile=True)

    assert_rewrites(inline_calls, build, gone="PartitionedCall", runs=False)


def test_the_function_that_keras_2_has_for_a_cpu_is_inlined():
    def prefer_a_cpu(draft):
        implement_an_api(draft)
        draft.functions["f"].attr["api_preferred_device"].s = b"CPU"

    passes = [prefer_a_cpu, inline_calls]
    assert_rewrites(passes, lambda g, x: call(g, second_half, x), ROW, gone="StatefulPartitionedCall")


def make_a_template(draft):
    draft.functions["f"].signature.attr.add(name="T", type="type")


def implement_an_api(draft):
    draft.functions["f"].attr["api_implements"].s = b"lstm"


@pytest.mark.parametrize(("edit", "reason"), [(make_a_template, "template"), (implement_an_api, "implements an API")])
def test_guards_on_the_function(edit, reason):
    assert_declines([edit, inline_calls], lambda g, x: call(g, second_half, x), ROW, reason=reason, runs=False)
