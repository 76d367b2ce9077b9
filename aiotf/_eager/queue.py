"""Async mode: an ordered, bounded queue of ops in front of one of TensorFlow's async executors.

An op passes three hands. The caller's task accepts it into the backlog. A worker hands it to the executor, one
op of a queue at a time. A watcher thread, which lives while any op is in flight, sees it end and wakes whoever
waits. So no worker ever waits for a queued op, and a cancelled wait leaves nothing behind.
"""

import itertools
import operator
import os
import threading
from collections import OrderedDict, deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, cast

from aiotf._core.job import NEW, RUNNING, WAITING, Job, Line
from aiotf._core.lock import LOCK
from aiotf._core.threads import background, chore
from aiotf._core.wakeup import raise_if_cancelled, wait
from aiotf._eager.cancel import STUCK, Canceller
from aiotf._eager.context import SMALL, NativeContext, OnExecutor
from aiotf._eager.dispatch import (
    Operand,
    as_result,
    as_tensors,
    launch,
    ops_to_await,
    prepare,
    stopped_error,
    tensors_among,
)
from aiotf._eager.lifetime import QueueLifetime
from aiotf._eager.pending import ACCEPTED, FINISHED, HANDED_OVER, Failure, ParkedJob, Pending
from aiotf._eager.plan import OpPlan
from aiotf._eager.shortcut import PreparedOp, devices_of, prepare_on_loop
from aiotf._eager.tensor import Tensor, from_constant
from aiotf._ops.attrs import to_constant
from aiotf._ops.preconditions import PRECONDITIONS, has_unsafe_kernel
from aiotf._platform import monotonic
from aiotf.errors import CancelledError, ClosedError, Error
from aiotf.native import Handle, call, thread_status, with_gil, without_gil

# After so many ops without a pause, a producer waits for their hand-over, and other tasks get their turn.
_LONGEST_STREAK = 32
_EXECUTOR_NOTE = "\n\tEncountered when executing an operation using EagerExecutor"

# A light op can be queued without giving up the GIL, unless this makes TensorFlow wait for its inputs' sizes.
_QUEUES_AT_ONCE = "TF_EAGER_ENABLE_SMALL_TENSOR_CPU_PINNING" not in os.environ
_is_light = operator.attrgetter("light")


class HandOver(ParkedJob):
    """The job that gives one op to the executor."""

    def __init__(self, queue: "OpQueue", name: str, tensors: Sequence[Tensor], reads_inputs: bool) -> None:
        super().__init__(queue.runtime.pool, queue.lifetime, [], queue.hand_over)
        self.queue = queue
        self.op = Pending(queue, name)
        self.tensors = tensors
        self.reads_inputs = reads_inputs  # to check them, so it waits until they are computed
        self.detached = False  # its caller has gone on, with outputs that are yet to get their handles

    def start(self) -> None:
        with LOCK:
            if self.state is NEW:
                self.queue.accept(self)

    def finish(self) -> None:
        self.queue.after_hand_over(self)
        self.tensors = ()
        super().finish()

    def abandon(self) -> None:
        with LOCK:
            super().abandon()
            self.op.unwanted = True
            if self.op.canceller is not None and self.op.stage != FINISHED:
                self.op.canceller.cancel_soon()


class OpQueue:
    """LOCK guards its state. `_feeding`, taken before LOCK, keeps hand-overs apart from the clearing of an error."""

    def __init__(self, runtime: NativeContext, label: str, max_pending: int) -> None:
        self.runtime = runtime
        self.lifetime = QueueLifetime(label, self._free, self._interrupt, self._running)
        self._backlog: Line = OrderedDict()
        self._max_pending = max_pending
        self._turn: HandOver | None = None  # has left the backlog, and is not done
        self._in_flight: deque[Pending] = deque()
        self._last_detached: Pending | None = None
        self._failure: Failure | None = None
        self._jammed = False  # an op in flight is known to fail, so no other may reach the executor
        self._watched = False
        self._streak = 0
        self._feeding = threading.Lock()
        self._executor: Handle | None = None
        self._marker_input: Tensor | None = None
        with LOCK:
            runtime.lifetime.require_open()
            runtime.lifetime.adopt(self.lifetime)

    # In the caller's task

    async def run(
        self, target: Any, inputs: Sequence[Any], attrs: Mapping[str, Any], device: Any, timeout: float | None
    ) -> Any:
        name = target if isinstance(target, str) else getattr(target, "name", "")
        job = HandOver(self, name, tensors_among(inputs), name in PRECONDITIONS and has_unsafe_kernel(name, attrs))
        if timeout is None and self._streak < _LONGEST_STREAK and self.runtime.pool.max_queue is None:
            await raise_if_cancelled()
            prepared = None if self.lifetime.closing else prepare_on_loop(self.runtime, target, inputs, attrs, device)
            outputs = None if prepared is None else self._detach(job, prepared)
            if outputs is not None:
                self._streak += 1
                return as_result(outputs)
        self._streak = 0
        job.args = (None, target, inputs, attrs, device)
        outputs = await wait(job, timeout)
        if outputs is None:
            # The op is lost with an earlier one, whose error the watcher is about to find.
            await self._wait_for(job.op, None if job.deadline is None else job.deadline - monotonic())
        return as_result(outputs)

    def _detach(self, job: HandOver, prepared: PreparedOp) -> list[Tensor] | None:
        """Accept the op, if there is room, and return its outputs without waiting for a worker."""
        outputs = [Tensor(self.runtime, dtype, job.op) for dtype in prepared.plan.output_dtypes]
        for tensor, placement in zip(outputs, prepared.placements, strict=True):
            tensor._placement = placement
        with LOCK:
            if len(self._backlog) + (self._turn is not None) + len(self._in_flight) >= self._max_pending:
                return None
            job.detached, job.args, job.op.outputs = True, (prepared,), outputs
            try:
                self.accept(job)
            except BaseException:  # a refusal, or Ctrl-C, which may have left it half accepted
                job.detached = False
                job.abandon()
                job.op.finish(None)
                raise
            self._last_detached = job.op
        return outputs

    async def wait(self, timeout: float | None) -> None:
        with LOCK:
            last = self._last_detached
            if last is None or last.stage != ACCEPTED:
                last = self._in_flight[-1] if self._in_flight else None
        await self._wait_for(last, timeout)
        self.raise_unreported()

    async def _wait_for(self, op: Pending | None, timeout: float | None) -> None:
        awaited = [] if op is None else [(op, FINISHED)]
        await wait(ParkedJob(background, self.lifetime, awaited, self._wait_for_executor), timeout)
        if op is not None and op.failure is not None:
            raise op.failure.report()

    def raise_unreported(self) -> None:
        with LOCK:
            failure, self._failure = self._failure, None
            if failure is not None and not failure.reported:
                raise failure.report()

    # Under LOCK

    def accept(self, job: HandOver) -> None:
        if self._failure is not None and not self.lifetime.closing:
            self.raise_unreported()
        job.accept()
        # Only ops accepted before this one are waited for, so queues cannot wait for each other in a ring.
        job.awaited = ops_to_await(job.tensors, None if job.reads_inputs else self)
        if job.awaited:
            job.op.sources = [op for op, _ in job.awaited]
        if job.detached:
            self._note_uses(job)
        job.wait_in(self._backlog)
        self._start_next()

    def _note_uses(self, job: HandOver) -> None:
        for tensor in job.tensors:
            if tensor._uses is not None:
                uses = {queue: use for queue, use in tensor._uses.items() if use.stage != FINISHED}
                # One that is still to be handed over comes after an op that just was.
                if job.detached or self not in uses or uses[self].stage != ACCEPTED:
                    uses[self] = job.op
                tensor._uses = uses

    def _start_next(self) -> None:
        if self._turn is None and self._backlog and len(self._in_flight) < self._max_pending:
            self._turn = cast(HandOver, next(iter(self._backlog)))
        # A step of its own, so that the next call makes up for one that Ctrl-C has interrupted.
        if self._turn is not None and self._turn in self._backlog:
            self._turn.proceed()

    def after_hand_over(self, job: HandOver) -> None:
        op = job.op
        if job.detached and not op.in_flight and op.stage != FINISHED:  # only an abort drops such a job
            failure = Failure(op.name, ClosedError("It was dropped by a close."), 0)
            failure.reported = self.lifetime.aborted or self._failure is not None
            self._failure = self._failure or failure
            op.finish(failure)
        if self._turn is job:
            self._turn = None
        self._start_next()

    def _running(self) -> list[Canceller | None]:
        """The canceller of the op that is being worked on, or None for one without. Empty if there is no such op."""
        if self._in_flight:
            op = self._in_flight[0]
            return [op.canceller] if all(source.stage == FINISHED for source in op.sources) else []
        return [None] if self._turn is not None and self._turn.state is RUNNING else []

    # On a worker

    def hand_over(self, job: HandOver, prepared: PreparedOp | None, *arguments: Any) -> Sequence[Tensor] | None:
        """The op's outputs, or None if it is lost with an earlier op."""
        op, runtime = job.op, self.runtime
        runtime.delete_dropped()
        plan, operands = prepare(runtime, *arguments) if prepared is None else prepared[:2]
        with self._feeding:
            if op.stage == FINISHED:
                return None
            outputs = op.outputs if job.detached else [Tensor(runtime, dtype, op) for dtype in plan.output_dtypes]
            if not self._jammed:
                with OnExecutor(runtime, self._open_executor()):
                    self._launch(job, plan, operands, outputs)
            taken = op.probe is not None
            if taken and prepared is None:
                plan.placements[devices_of(operands)] = [tensor._placement for tensor in outputs]
            with LOCK:
                op.in_flight, op.outputs = True, outputs
                self._in_flight.append(op)
                if not job.detached:
                    self._note_uses(job)
                if taken:
                    op.reach(HANDED_OVER)
                else:
                    self._jammed = True
                if not self._watched:
                    chore(self._watch, owner=self.lifetime)
                    self._watched = True
        return outputs if taken else None

    def _launch(self, job: HandOver, plan: OpPlan, operands: Sequence[Operand], outputs: Sequence[Tensor]) -> None:
        """Set the op's probe, or its refusal. An error that is this op's alone is raised, if its caller waits."""
        op = job.op
        queued = False
        try:
            inputs = as_tensors(self.runtime, operands, plan.label)
            if plan.check_operands is not None:
                plan.check_operands(operands)
            if plan.can_stop:
                op.canceller = plan.new_canceller()
            # After the canceller is set, so that a stop finds either that or an op that will not run.
            if job.stopped:
                raise stopped_error(plan)
            light = plan.is_brief and all(map(self._is_light_input, inputs))
            plan.launch(
                self.runtime, inputs, outputs, op.canceller, with_gil if light and _QUEUES_AT_ONCE else without_gil
            )
            queued, op.light = True, light
            op.probe = outputs[0] if outputs else self._queue_marker()
        except Exception as error:
            if not queued and not job.detached and self._executor_is_well():
                if op.canceller is not None:
                    op.canceller.free()
                raise
            op.refusal = error

    def _is_light_input(self, tensor: Tensor) -> bool:
        op = tensor._op
        return tensor._size_class <= SMALL if op is None else op.light and op.queue is self

    def _queue_marker(self) -> Tensor:
        """A tensor that is ready when all the ops before it are. TensorFlow can wait for a tensor, but not an op."""
        if self._marker_input is None:
            self._marker_input = from_constant(self.runtime, to_constant(True, None, "A marker"), "A marker")
        return launch(self.runtime, "Identity", (self._marker_input,), {})[0]

    def _executor_is_well(self) -> bool:
        try:
            self._queue_marker()
        except Error:
            return False
        return True

    def _open_executor(self) -> int:
        if self._executor is None:
            # Without TensorFlow's own limit on ops in flight, which would block a worker.
            pointer = without_gil.TFE_NewExecutor(True, False, 0)
            self._executor = Handle("eager executor", pointer, without_gil.TFE_DeleteExecutor, self.lifetime.label)
        return self._executor.pointer

    # On a watcher

    def _watch(self) -> None:
        status, in_flight = thread_status(), self._in_flight
        while True:
            with LOCK:
                ops = list(itertools.takewhile(_is_light, in_flight))
            # Ops end in order, so one wait, and one hand-over of the GIL, does for a run of light ones.
            if len(ops) > 1 and _succeeds(ops[-1], status, without_gil):
                for op in ops[:-1]:
                    _succeeds(op, status, with_gil)
            else:
                op = in_flight[0]
                ops = [] if not _succeeds(op, status, without_gil) and self._fail_all(op) else [op]
                if op.canceller is not None:
                    op.canceller.free()
            with LOCK:
                for _ in ops:
                    in_flight.popleft().finish(None)
                self._start_next()
                if not in_flight:
                    self._watched = False
                    return

    def _fail_all(self, culprit: Pending) -> bool:
        """An executor drops every op behind one that fails, and refuses more until it is cleared."""
        with self._feeding:
            cause = self._drain_executor() or culprit.refusal
            if cause is None:
                return False
            canceller = culprit.canceller
            stopped = isinstance(cause, CancelledError) and canceller is not None and canceller.cancelled
            if stopped and canceller is not None and canceller.found_stuck:
                cause = ClosedError(f"It {STUCK}.")
            elif stopped and culprit.unwanted and not self.lifetime.aborted:
                cause = CancelledError("It was stopped, since the call that queued it was cancelled.")
            elif stopped:
                cause = ClosedError("It was stopped by a close.")
            for op in self._in_flight:
                if op.canceller is not None:
                    op.canceller.free()
            with LOCK:
                jobs = [*([] if self._turn is None else [self._turn]), *cast("Iterable[HandOver]", self._backlog)]
                lost = [
                    *self._in_flight,
                    *(job.op for job in jobs if not job.op.in_flight and job.op.stage != FINISHED),
                ]
                failure = Failure(culprit.name, cause, len(lost) - 1)
                # Whoever asked for a stop needs no news of it.
                asked = (self.lifetime.aborted and isinstance(cause, ClosedError)) or (
                    stopped and culprit.unwanted and len(lost) == 1
                )
                failure.reported = asked
                self._failure, self._jammed = failure, False
                self._in_flight.clear()
                for op in lost:
                    op.finish(failure)
                # A lost op must not hold up its queue until another queue's op ends.
                for job in jobs:
                    job.awaited = []
                if self._turn is not None and self._turn.state is WAITING:
                    self._turn.proceed()
        return True

    def _wait_for_executor(self, job: Job) -> None:
        # Not while later ops are in flight: the call would wait for those too.
        if self._feeding.acquire(False):
            try:
                error = None if self._in_flight else self._drain_executor()
            finally:
                self._feeding.release()
            if error is not None:
                raise error

    def _drain_executor(self) -> Error | None:
        """Wait for all that the executor has, then take its error and clear it."""
        if self._executor is not None:
            try:
                call(without_gil.TFE_ExecutorWaitForAllPendingNodes, self._executor.pointer)
            except Error as error:
                without_gil.TFE_ExecutorClearError(self._executor.pointer)
                return type(error)(str(error).partition(_EXECUTOR_NOTE)[0])
        return None

    # As chores of the lifetime

    def _interrupt(self) -> None:
        with LOCK:
            ops = [*self._in_flight, *([] if self._turn is None else [self._turn.op])]
        for op in ops:
            if op.canceller is not None:
                op.canceller.cancel()

    def _free(self) -> None:
        self._drain_executor()
        if self._executor is not None:
            self._executor.free()
        self._marker_input = self._last_detached = None


def _succeeds(op: Pending, status: int, functions: Any) -> bool:
    """Wait for the op to end."""
    if op.probe is None:
        return False
    try:
        for tensor in op.outputs or (op.probe,):
            tensor._measure(status, functions)
    except Error:
        return False
    return True
