"""Runs a small graph before and after some optimizing passes.

A test gives a function `build(g, x)`, which makes the graph's outputs from its inputs with a `Builder`.
"""

import asyncio
import logging
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

import aiotf
from aiotf._core.wakeup import wait
from aiotf._model.reloading import EndpointJob
from aiotf._optimize.installing import Installed, read_with_shapes
from aiotf._optimize.plan import OptimizedPlan
from aiotf._optimize.reading import read_draft
from aiotf._optimize.rules import run_passes

IMAGE, ANY_IMAGE, SEQUENCE, ROW = (None, 8, 8, 4), (None, None, None, 4), (None, None, 6), (None, 6)
checks_reasons = True  # tests/optimize/count_guards.py turns it off, so that a guard counts only for what it prevents


class Builder:
    """`g.Relu(x)` adds that op, and `g.w(3, 4)` a constant of random weights."""

    def __init__(self, graph=None, seed=0):
        self.graph = aiotf.Graph() if graph is None else graph
        self.initializers = []
        self.random = np.random.default_rng(seed)

    def __getattr__(self, op):
        return lambda *inputs, **attrs: self.graph.op(op, *inputs, **attrs)

    def w(self, *shape, low=-1.0):
        return self.const(self.random.uniform(low, 1, shape))

    def const(self, value, dtype="float32"):
        return self.graph.constant(np.asarray(value, dtype))

    def variable(self, value, name, dtype="float32"):
        """The handle of a variable that has `value` when the graph runs."""
        handle = self.VarHandleOp(dtype=dtype, shape=np.shape(value), shared_name=name, name=name)
        self.initializers.append(self.AssignVariableOp(handle, self.const(value, dtype)))
        return handle

    def function(self, build, *shapes, name="f"):
        """The function that `build(g, x, ...)` describes."""
        inner = Builder()
        arguments = [inner.graph.placeholder("float32", shape) for shape in shapes]
        return inner.graph.to_function(name, arguments, build(inner, *arguments))

    def conv(self, x, size=3, out=4, strides=1, padding="SAME", weights=None, op="Conv2D", **attrs):
        weights = self.w(size, size, x.shape[-1], out) if weights is None else weights
        strides = [1, *np.broadcast_to(strides, 2).tolist(), 1]
        return self.graph.op(op, x, weights, strides=strides, padding=padding, **attrs)

    def depthwise(self, x, out=1, **attrs):
        return self.conv(x, out=out, op="DepthwiseConv2dNative", **attrs)

    def dense(self, x, out=5):
        return self.MatMul(x, self.w(x.shape[-1], out))

    def pad(self, x, before, after):
        return self.Pad(x, [[0, 0], [before, after], [before, after], [0, 0]])

    def unknown(self, x):
        """The same values, which no pass can take for constant."""
        return self.PlaceholderWithDefault(x, shape=x.shape)

    def claim(self, x, shape):
        """As after `set_shape`, which nothing checks. All that is proven of the result is its type."""
        return self.PlaceholderWithDefault(x, shape=None, _output_shapes=[shape])

    def norm(self, x):
        """A batch norm as Keras 3 spells it."""
        size = x.shape[-1]
        scale = self.Rsqrt(self.w(size, low=0.2) + 1e-3) * self.w(size)
        return x * scale + (self.w(size) - self.w(size) * scale)

    def fused_norm(self, x, training=False):
        statistics = [self.const([])] * 2 if training else [self.w(4), self.w(4, low=0.2)]
        return self.FusedBatchNormV3(x, self.w(4), self.w(4), *statistics, is_training=training)

    def assertion(self, x):
        """Fails if an element of `x` is 100 or more."""
        return self.Assert(self.All(self.Reshape(x < 100.0, [-1]), 0), [self.graph.constant("too large")])


@dataclass
class Outcome:
    before: Counter = field(default_factory=Counter)  # how many nodes of each op
    after: Counter = field(default_factory=Counter)
    changed_by: list = field(default_factory=list)
    reasons: str = ""
    fell_back: list = field(default_factory=list)  # for each of the inputs, whether the plain graph had to answer


def random_inputs(shapes, unknown_sizes=(1, 3, 7)):
    random = np.random.default_rng(1)
    return [
        [random.normal(size=[unknown if size is None else size for size in shape]) for shape in shapes]
        for unknown in unknown_sizes
    ]


def rewritten(passes, build, *shapes, inputs=None, share=1e-4, runs=True, inspect=None):
    """Apply `passes`, and assert that each of `inputs` gets the same answer or the same kind of error as before.

    `shapes` are those of the graph's float32 inputs, and an item of `inputs` is an array for each.
    `inspect` is called with the draft after the passes.
    """
    g, shapes, outcome = Builder(), shapes or (IMAGE,), Outcome()
    feeds = [g.graph.placeholder("float32", shape) for shape in shapes]
    fetches = build(g, *feeds)
    fetches = list(fetches) if isinstance(fetches, (list, tuple)) else [fetches]
    model, claims = read_with_shapes([tensor.op for tensor in feeds + fetches])
    draft = read_draft(model, claims, [feed.name for feed in feeds], [fetch.name for fetch in fetches])
    outcome.before = Counter(node.op for node in draft.nodes()[:-1])
    with _Reasons() as reasons:
        outcome.changed_by = run_passes(draft, passes if isinstance(passes, list) else [passes])
    outcome.after, outcome.reasons = Counter(node.op for node in draft.nodes()[:-1]), "\n".join(reasons)
    if inspect is not None:
        inspect(draft)

    def compare(endpoint, job):
        plain = endpoint.plan
        fast = Installed(job, plain.runtime, draft, set()).plan
        for arrays in random_inputs(shapes) if inputs is None else inputs:
            arrays = [np.asarray(x, np.float32) for x in (arrays if isinstance(arrays, list) else [arrays])]
            expected = answer_of(plain, job, arrays)
            assert inputs is not None or not isinstance(expected, type), "The graph refuses its random input."
            assert_same(answer_of(OptimizedPlan(plain, fast), job, arrays), expected, share)
            outcome.fell_back.append(isinstance(answer_of(fast, job, arrays), type))

    async def run():
        ends = [{f"{number:02}": tensor for number, tensor in enumerate(tensors)} for tensors in (feeds, fetches)]
        settings = {"inputs": ends[0], "outputs": ends[1], "init": g.initializers, "diagnose": False}
        async with await aiotf.Model.from_graph(g.graph, **settings) as model:
            await wait(EndpointJob(model._lifetime, None, compare), None)

    if outcome.changed_by and runs:
        asyncio.run(run())
    draft.clear()
    assert inputs is not None or not any(outcome.fell_back), "The rewritten graph fails on a usual input."
    return outcome


def assert_rewrites(passes, build, *shapes, gone="", left="", **options):
    """`gone` and `left` name ops, with spaces between."""
    outcome = rewritten(passes, build, *shapes, **options)
    assert outcome.changed_by, outcome.reasons
    assert set(gone.split()) <= outcome.before.keys()
    assert not set(gone.split()) & outcome.after.keys(), outcome.reasons
    assert set(left.split()) <= outcome.after.keys(), outcome.reasons
    return outcome


def assert_declines(passes, build, *shapes, reason, left="", **options):
    """A guard gives `reason`, and the last pass changes nothing, or else keeps every node of the ops in `left`."""
    outcome = rewritten(passes, build, *shapes, **options)
    if left:
        assert all(outcome.after[op] >= outcome.before[op] > 0 for op in left.split())
    else:
        assert (passes[-1] if isinstance(passes, list) else passes).__name__ not in outcome.changed_by
    assert reason in outcome.reasons or not checks_reasons, outcome.reasons
    return outcome


def answer_of(plan, job, arrays):
    """The results, or the class of the error."""
    try:
        return plan.run(job, arrays)
    except aiotf.Error as error:
        return type(error)


def assert_same(found, expected, share=1e-4):
    if isinstance(expected, type) or isinstance(found, type):
        assert found is expected
        return
    for actual, wanted in zip(found, expected, strict=True):
        assert (actual.dtype, actual.shape) == (wanted.dtype, wanted.shape)
        if wanted.dtype.kind == "f":
            size = float(np.abs(wanted[np.isfinite(wanted)]).max(initial=0))
            np.testing.assert_allclose(actual.astype(float), wanted.astype(float), rtol=0, atol=share * size)
        else:
            np.testing.assert_array_equal(actual, wanted)


class _Reasons(logging.Handler):
    def __enter__(self):
        self.logger, self.lines = logging.getLogger("aiotf.optimize"), []
        self.logger.setLevel(logging.DEBUG)
        self.logger.addHandler(self)
        return self.lines

    def __exit__(self, *_):
        self.logger.removeHandler(self)
        self.logger.setLevel(logging.NOTSET)

    def emit(self, record):
        self.lines.append(record.getMessage())
