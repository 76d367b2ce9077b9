"""Times two ways to compute each layer, in a session of its own that is closed before the model serves.

All the layers are in one graph, and the trace of a run gives the time of each. Layers that differ only in the values
of their weights are timed once.
"""

import math
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from aiotf._core.job import Job
from aiotf._core.lock import LOCK
from aiotf._graph.graph import Graph
from aiotf._optimize.draft import Draft
from aiotf._optimize.installing import Installed
from aiotf._optimize.measuring import Budget
from aiotf._optimize.nodes import Node, Value
from aiotf._optimize.shapes import Shapes
from aiotf._session.native_session import NativeSession
from aiotf._session.plan import RunOptions
from aiotf._session.step import INLINE
from aiotf._session.trace import RunMetadata
from aiotf._util.toposort import needs_first
from aiotf._values import protos
from aiotf._values.dtypes import Array, DType

_ROUNDS = 5  # after a first run, which prepares the kernels
_SOFTWARE_TRACE = 1
# Other inputs than the sample will come, and the larger they are, the likelier oneDNN wins. So it wins a tie.
_MARGIN = 1.05
# Below this many multiplications, TensorFlow's kernel ends before oneDNN's has even been looked up.
_LEAST_WORK = 30_000
# A layer that there is no time to try gets oneDNN's kernel from this many on.
_LEAST_WORK_UNTRIED = 1_000_000
# On one thread, it wins from this many on.
_LEAST_WORK_ON_ONE_THREAD = 100_000
# To plan the trials, by a slow core of today: preparing a pair of kernels, storing a weight, and one multiplication.
_SECONDS_TO_PREPARE, _SECONDS_A_WEIGHT, _SECONDS_A_PRODUCT = 0.006, 2e-8, 5e-11


class Offer(NamedTuple):
    """Two values that are the same function of `x` and of constants. The first input of `product` is `x`."""

    product: Node
    usual: Value
    other: Value

    @property
    def x(self) -> Value:
        return self.product.inputs[0]


def trials_for(draft: Draft, feeds: Sequence[Array], offers: Sequence[Offer]) -> list["Trial"]:
    """At the sizes that `feeds` lead to."""
    sizes = Shapes()
    for feed, array in zip(draft.feeds, feeds, strict=True):
        sizes.declare(feed, array.shape)
    trials = [Trial.of(offer, sizes, max((len(x) for x in feeds if x.ndim), default=1)) for offer in offers]
    sizes.clear()
    return trials


def offers_for_one_thread(trials: Sequence["Trial"]) -> list[Offer]:
    """On one thread, oneDNN's kernel wins for all but the tiniest layers, so none is timed."""
    return [trial.offer for trial in trials if trial.work >= min(_LEAST_WORK_ON_ONE_THREAD, _LEAST_WORK_UNTRIED)]


def faster_offers(job: Job, runtime: NativeSession, budget: Budget, trials: Sequence["Trial"]) -> list[Offer]:
    """The offers whose other value is the faster one."""
    with budget.spending():
        kinds = {trial.kind: trial for trial in sorted(trials, key=lambda trial: trial.work)}
        wins = {kind: trial.work >= _LEAST_WORK_UNTRIED for kind, trial in kinds.items()}
        tried, seconds = [], budget.left()
        for trial in kinds.values():
            if trial.work >= _LEAST_WORK and trial.cost <= seconds:
                tried.append(trial)
                seconds -= trial.cost
        for trial, (usual, other) in zip(tried, _time(job, runtime, tried) if tried else (), strict=True):
            wins[trial.kind] = other < usual * _MARGIN
    return [trial.offer for trial in trials if wins[trial.kind]]


class Trial(NamedTuple):
    offer: Offer
    shape: tuple[int, ...]  # of its input
    kind: str
    work: int  # multiplications
    cost: float  # the seconds that timing it will take, roughly

    @classmethod
    def of(cls, offer: Offer, sizes: Shapes, rows: int) -> "Trial":
        """A size that depends on values is taken to be the sample's rows on the first axis, and 32 on any other."""
        product, weights = offer.product, np.asarray(offer.product.inputs[1].constant)
        channels = offer.x.size(-1) or weights.shape[-1 if product.attr("transpose_b") else -2]
        found = sizes.prove(offer.x) or (None,) * weights.ndim
        shape = (found[0] or max(rows, 1), *(size or 32 for size in found[1:-1]), channels)
        work = math.prod(shape[:-1]) * weights.size // math.prod(product.attr("strides", ()))
        kernel = offer.other.producer
        attrs = [(key, kernel.attr(key)) for key in sorted(kernel.attrs)]
        cost = _SECONDS_TO_PREPARE + weights.size * _SECONDS_A_WEIGHT + 2 * (_ROUNDS + 1) * work * _SECONDS_A_PRODUCT
        return cls(offer, shape, repr((product.op, shape, weights.shape, attrs)), work, cost)


def _time(job: Job, runtime: NativeSession, trials: Sequence[Trial]) -> list[tuple[float, float]]:
    """For each trial, the least nanoseconds that its usual value took, and that its other one did."""
    graph, bench, results = Graph(), Draft({}), list[Value]()
    for number, trial in enumerate(trials):
        name = graph.placeholder(DType.float32, trial.shape).op.name
        x = bench.new_node(name, "Placeholder", {"dtype": protos.AttrValue(type=DType.float32)})
        x.is_shared = True
        bench.add_feed(x.output, trial.shape)
        for form, value in enumerate((trial.offer.usual, trial.offer.other)):
            bench.caller.layer = f"trial_{2 * number + form}_"
            results.append(_copy(bench, value, {trial.offer.x: x.output}))
    bench.connect(bench.caller, results, ())
    feeds = [np.ones(trial.shape, np.float32) for trial in trials]
    best = [math.inf] * len(results)
    scratch = NativeSession(graph, runtime.pool, None, "", "trial of kernels")
    try:
        plan = Installed(job, scratch, bench, set()).plan
        for _ in range(_ROUNDS + 1):
            options = RunOptions(protos.RunOptions(trace_level=_SOFTWARE_TRACE, inter_op_thread_pool=INLINE), True)
            plan.run(job, feeds, options)
            spent = Counter[int]()
            for device in RunMetadata.FromString(options.metadata).step_stats.dev_stats:
                for node in device.node_stats:
                    if found := re.search(r"trial_(\d+)_", node.node_name):
                        spent[int(found[1])] += node.all_end_rel_nanos
            best = [min(least, spent[number]) for number, least in enumerate(best)]
    finally:
        with LOCK:  # Only now, since closing the model would have freed it under a run.
            runtime.lifetime.adopt(scratch.lifetime)
            scratch.lifetime.close()
    return list(zip(best[::2], best[1::2], strict=True))


def _copy(bench: Draft, result: Value, copies: dict[Value, Value]) -> Value:
    """Compute `result` in `bench`, from the values that have copies there and from constants."""
    for value in needs_first([result], lambda value: () if value in copies else value.producer.inputs):
        if value not in copies:
            node, operands = value.producer, [copies[operand] for operand in value.producer.inputs]
            copies[value] = bench.add(node.op, *operands, **node.attrs) if operands else bench.constant(value.constant)
    return copies[result]
