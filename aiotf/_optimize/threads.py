"""Runs an optimized signature with each op on one thread, whenever that is faster.

Sharing an op out among threads takes about 100 microseconds. A lone caller gains by it only if the ops are large, and
with a call for each CPU nobody does. So a signature may get a serial copy, in one of two ways:

- One with small layers is copied at load, and timed. If the copy wins, it takes every call up to the sample's size.
- Any other is copied in the background once it has kept every CPU busy, so a quiet model never pays for that.

Either copy also takes larger calls while every CPU is busy. But the same call must always get the same bits, and the
order of a sum may depend on the threads. So the first such call of each shape runs both ways, and later ones use the
copy only if those two answers were the same.
"""

import logging
import os
import re
from collections.abc import Sequence
from time import perf_counter

import numpy as np

from aiotf._core.job import Job
from aiotf._core.lock import LOCK
from aiotf._core.threads import background
from aiotf._optimize.draft import Draft
from aiotf._optimize.rules import attempt, require
from aiotf._platform.cpus import usable_cpus
from aiotf._session.native_session import NativeSession
from aiotf._session.plan import RunPlan
from aiotf._session.serial_copy import CopyingJob, can_copy, serial_copy
from aiotf._values.dtypes import Array, DType
from aiotf.errors import Error

_logger = logging.getLogger("aiotf.optimize")

# A signature has small layers if they average at most this many multiplications. Beyond it, the copy never won.
_MOST_WORK_A_LAYER = 8_000_000
# The copy runs on other threads than the caller's. A smaller call would lose more by that than it gains.
_LEAST_WORK, _LEAST_SECONDS = 10_000_000, 0.001
# A signature with large layers is copied after so many calls that found every CPU busy.
_BUSY_CALLS = 8
# The two ways are compared for so many shapes at most.
_MOST_SHAPES = 64
# The copy has its own of the model's constants, and a session holds each of those seven times.
_MOST_CONSTANT_BYTES = 1 << 20
# After one of these ops, the inputs' shapes no longer settle how much work a call is, or the order of its sums.
_SIZED_BY_VALUES = re.compile(r"Where|.*NonMaxSuppression.*|Unique.*|DynamicPartition|.*Segment.*|Bincount|LoopCond")


def may_copy(runtime: NativeSession, draft: Draft) -> bool:
    """Whether a serial copy of the draft could run, and would differ from the original in nothing but its threads."""
    with attempt("The serial copy", draft.caller):
        threads = runtime._config.intra_op_parallelism_threads or os.environ.get("TF_NUM_INTRAOP_THREADS")
        require(str(threads or usable_cpus()) != "1", "its ops have one thread already")
        require(can_copy() and runtime.can_run_inline and draft.only_cpus, "its session cannot have one")
        require(all(x.dtype in (DType.float32, DType.uint8) for x in draft.feeds), "an input is no image or signal")
        constant_bytes = 0
        for node in draft.nodes():
            definition, is_fed = draft.definition(node.op), any(output in draft.feeds for output in node.outputs)
            calls = node.op in draft.functions or any("func" in attr.type for attr in definition.attr)
            require(not calls and not _SIZED_BY_VALUES.fullmatch(node.op), f"its {node.op} may do any amount of work")
            require(is_fed or not definition.is_stateful or node.op == "Assert", f"its {node.op} has the model's state")
            constant_bytes += node.attrs["value"].ByteSize() if node.op == "Const" and node.is_shared else 0
        require(constant_bytes <= _MOST_CONSTANT_BYTES, "it has large constants")
        return True
    return False


def has_small_layers(work: Sequence[int]) -> bool:
    """`work` has the multiplications of each layer, at the sample's size."""
    return _LEAST_WORK <= sum(work) <= _MOST_WORK_A_LAYER * len(work)


class ThreadChooser:
    """Runs each call by `plan` or by its serial copy. Workers share it without a lock: a race repeats a comparison."""

    def __init__(self, plan: RunPlan) -> None:
        self.plan = plan
        self.copy: RunPlan | None = None
        self.most_elements = 0  # A call whose inputs have no more than this always runs by the copy.
        self._cpus, self._busy_calls = usable_cpus(), 0
        self._running: set[Job] = set()
        self._agrees: dict[object, bool] = {}  # by the shapes of the inputs

    def run(self, job: Job, arrays: Sequence[Array], keep: frozenset[int] | None = None) -> list[Array]:
        self._running.add(job)
        try:
            return self._run(job, arrays, keep)
        finally:
            self._running.discard(job)

    def _run(self, job: Job, arrays: Sequence[Array], keep: frozenset[int] | None) -> list[Array]:
        copy, pool = self.copy, self.plan.runtime.pool
        if copy is not None and self.is_always_serial(arrays):
            return copy.run(job, arrays, keep=keep)
        # The callers that time a plan at load are not the executor's. They use a copy, but cause none to be made.
        if max(len(pool.running) - len(pool.blocked), len(self._running) if copy else 0) < self._cpus:
            return self.plan.run(job, arrays, keep=keep)
        shapes = tuple(array.shape for array in arrays)
        if copy is not None and self._agrees.get(shapes):
            return copy.run(job, arrays, keep=keep)
        start = perf_counter()
        results = self.plan.run(job, arrays, keep=keep)
        if perf_counter() - start >= _LEAST_SECONDS:
            if copy is None:
                self._count_busy_call(arrays)
            elif shapes not in self._agrees and len(self._agrees) < _MOST_SHAPES and _show_rounding(arrays, results):
                self._agrees[shapes] = all(map(_have_same_bits, results, copy.run(job, arrays)))
        return results

    def is_always_serial(self, arrays: Sequence[Array]) -> bool:
        return 0 < sum(array.size for array in arrays) <= self.most_elements

    def make_copy(self, job: Job, arrays: Sequence[Array]) -> None:
        """It runs the copy once, so that no caller waits while TensorFlow prepares it. A failure leaves no copy."""
        try:
            copy = serial_copy(job, self.plan)
            copy.run(job, arrays)
            self.copy = copy
        except Error as error:
            _logger.debug("An optimized signature has no serial copy.", exc_info=error)

    def _count_busy_call(self, arrays: Sequence[Array]) -> None:
        lifetime = self.plan.runtime.lifetime
        with LOCK:
            self._busy_calls += 1
            is_due = self._busy_calls == _BUSY_CALLS and not lifetime.closing
        if is_due:  # The caller's own job keeps the session from being freed meanwhile.
            CopyingJob(background, lifetime, self.make_copy, [array.copy() for array in arrays]).force_start()


def _show_rounding(arrays: Sequence[Array], results: Sequence[Array]) -> bool:
    """Equal terms add up alike in any order, and a label hides the last bits of its scores."""
    scores = [result for result in results if result.dtype.kind == "f"]
    return bool(scores) and all(array.size and array.min() < array.max() for array in arrays)


def _have_same_bits(first: Array, second: Array) -> bool:
    if first.dtype.kind == "O":
        return np.array_equal(first, second)
    return first.shape == second.shape and first.tobytes() == second.tobytes()
