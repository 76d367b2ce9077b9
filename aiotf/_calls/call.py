"""An endpoint of a graph, such as a signature or a callable, and one call of it."""

from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any, Protocol

from aiotf._calls.held import HeldCalls
from aiotf._calls.stats import Recorder
from aiotf._core.job import NEW, RUNNING, Job
from aiotf._core.lock import LOCK
from aiotf._session.plan import Feed, RunPlan
from aiotf._values.dtypes import Array
from aiotf.executor import Pool


class CallQueue(Protocol):
    def add(self, call: "Call") -> None: ...


class Endpoint:
    """Turns a caller's inputs into a plan's feeds, and its fetches into the caller's answer."""

    label = "A callable"  # starts a line in the log
    # How far, as a part of an output's largest value, rounding may move it when the size of the batch changes.
    rounding = 1e-4

    def __init__(self, plan: RunPlan, feeds: Sequence[Feed], recorder: Recorder) -> None:
        self.plan = plan
        self.saved_plan = plan  # stays the user's own graph when `plan` is replaced by an optimized one
        self.feeds = feeds
        self.recorder = recorder
        self.owner = plan.runtime.lifetime
        self.batcher: CallQueue | None = None

    def convert(self, inputs: Any) -> list[Array]:
        raise NotImplementedError

    def answer(self, job: Job, inputs: Any) -> Any:
        """For a call that is not batched."""
        return self.present(self.plan.run(job, self.convert(inputs)))

    def run(self, job: Job, arrays: Sequence[Array]) -> list[Array]:
        """The run of a batch, whose results are then shared out."""
        return self.plan.run(job, arrays)

    def present(self, results: list[Array]) -> Any:
        raise NotImplementedError


class Endpoints(Protocol):
    pool: Pool

    @property
    def holds(self) -> Sequence[HeldCalls]:
        """The open blocks of `aiotf.testing.hold`, innermost last."""

    def endpoint(self, name: Any) -> Endpoint:
        """Called under LOCK, so the endpoint is still open when the call is accepted."""


class Call(Job):
    """It runs as a job of its own, or waits in a batcher and runs as part of a batch's job."""

    endpoint: Endpoint  # once `start` has found it
    # By `perf_counter`. A run that its caller has left may not have ended yet.
    created: float
    started: float | None = None
    ended: float | None = None
    batch_size = 0  # the rows of the run that answered it, if that went through a batcher

    # Set by the batcher: the converted inputs, their rows, and what to tell when the caller leaves a running batch.
    arrays: Sequence[Array] = ()
    rows = 0
    on_leave: Callable[[], object] | None = None

    def __init__(self, endpoints: Endpoints, name: Any, inputs: Any) -> None:
        self.pool = endpoints.pool
        self.endpoints = endpoints
        self.name = name
        self.args = (inputs,)
        self.created = perf_counter()

    def start(self) -> None:
        with LOCK:
            if self.state is NEW:
                self.endpoint = endpoint = self.endpoints.endpoint(self.name)
                self.owner = endpoint.owner
                self.accept()
                self.dispatch()

    def dispatch(self) -> None:
        """Under LOCK: give the accepted call the line that it waits in next."""
        if self.endpoints.holds:
            self.endpoints.holds[-1].add(self)
        elif self.endpoint.batcher is None:
            self.pool.submit(self)
        else:
            self.endpoint.batcher.add(self)

    @staticmethod
    def function(call: "Call", inputs: Any) -> Any:
        endpoint = call.endpoint
        call.started = started = perf_counter()
        try:
            return endpoint.answer(call, inputs)
        finally:
            call.ended = ended = perf_counter()
            endpoint.recorder.count_lone_run(started - call.created, ended - started)

    def abort(self, reason: BaseException | None) -> None:
        super().abort(reason)
        if self.state is RUNNING and self.on_leave is not None:
            self.on_leave()
