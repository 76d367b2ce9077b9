"""A job: one piece of work for another thread, from when it is accepted until it is done."""

import enum
import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, Final, Protocol, TypeAlias

from aiotf._core import fork
from aiotf._core.lock import LOCK, completed_under_lock
from aiotf._core.wakeup import Reply, deadline_error
from aiotf._platform import monotonic
from aiotf.errors import ClosedError, Error


class State(enum.Enum):
    NEW = enum.auto()
    WAITING = enum.auto()  # accepted, and in a line
    RUNNING = enum.auto()
    DONE = enum.auto()


NEW, WAITING, RUNNING, DONE = State

# A place where jobs wait in order: for a worker, for a batch, or for an eager op. Only a job enters or leaves it.
Line: TypeAlias = "OrderedDict[Job, None]"

_job_sets: "weakref.WeakSet[JobSet]" = weakref.WeakSet()


class JobSet:
    """The unfinished jobs that need one resource. While there is one, the resource must stay."""

    def __init__(self, label: str) -> None:
        self.label = label
        self.jobs: set[Job] = set()
        self.closing = False
        self.parent: JobSet | None = None
        with LOCK:
            _job_sets.add(self)

    def require_open(self) -> None:
        if self.closing:
            raise self.refusal()

    def refusal(self) -> Error:
        return fork.fork_error() if fork.is_unsafe_child() else ClosedError(f"The {self.label} is closed.")

    def free_if_drained(self) -> None:
        """Free the resource, if the set is closing and nothing needs that any more."""

    def disown(self) -> None:
        """In a forked child: the jobs and the resource are the parent's."""
        self.closing = True
        self.jobs.clear()


class Scheduler(Protocol):
    """What a job needs of the threads that will run it. Each method is called under LOCK."""

    accepted: JobSet
    # The waiting jobs that count against a limit, or None if there is no limit.
    limited: "set[Job] | None"

    def require_room(self) -> None: ...
    def submit(self, job: "Job") -> None: ...
    def lend_thread(self, job: "Job") -> None: ...


class Job(Reply):
    """A call of `function(job, *args)` on a thread of `pool`. Neither that nor `owner` is freed before it is done.

    It goes from NEW to WAITING, RUNNING and DONE, or from WAITING straight to DONE if it is aborted. Methods
    that do not take LOCK themselves are called under it, except `execute`.
    """

    state = NEW
    stopped = False  # it runs, and has been told to end early
    # Frees an answer that owns something, if nobody takes it. It is called under LOCK.
    discard: Callable[[Any], object] | None = None
    is_users_function = False  # It may block for ever, so the interpreter's exit does not wait for it.
    began = 0.0  # by `perf_counter`, if it has got a worker of a bounded pool
    _abandoned = False
    _line: "Line | None" = None
    _on_stop: Callable[[], object] | None = None

    def __init__(self, pool: Scheduler, owner: JobSet, function: Callable[..., Any], *args: Any) -> None:
        self.pool = pool
        self.owner = owner
        self.function = function
        self.args = args

    def start(self) -> None:
        """Whoever calls this must abandon the job if it raises anything but a refusal, as `wait` does."""
        with LOCK:
            if self.state is NEW:
                self.accept()
                self.pool.submit(self)

    @completed_under_lock
    def force_start(self) -> None:
        """Start work that accepted jobs or a close depend on. It is never refused, and counts against no limit."""
        if self.state is NEW:
            self.state = WAITING
        if self.state is WAITING:
            self.owner.jobs.add(self)
            self.pool.accepted.jobs.add(self)
            self.pool.submit(self)

    def accept(self) -> None:
        """Raise why the job is refused, or else take it on. The caller then gives it a line to wait in."""
        assert self.state is NEW
        owner, pool = self.owner, self.pool
        if owner.closing or pool.accepted.closing:
            raise self.refusal()
        if pool.limited is not None:
            pool.require_room()
        self.state = WAITING
        owner.jobs.add(self)
        pool.accepted.jobs.add(self)
        if pool.limited is not None:
            pool.limited.add(self)

    def refusal(self) -> Error:
        """The error for a job that a close has refused or stopped."""
        return (self.owner if self.owner.closing else self.pool.accepted).refusal()

    def wait_in(self, line: Line) -> None:
        """Leave the line that the job is in, if that is another one."""
        assert self.state is WAITING
        if self._line is not None and self._line is not line:
            self._line.pop(self, None)
        self._line = line
        line[self] = None

    def begin(self) -> None:
        assert self.state is WAITING and self._line is not None
        del self._line[self]
        self._line = None
        self.state = RUNNING
        if self.pool.limited is not None:
            self.pool.limited.discard(self)

    def put_back(self) -> None:
        """Undo `begin`, for a job that ran as part of another one and must now run by itself."""
        assert self.state is RUNNING and not self.stopped
        self.state = WAITING

    def is_wanted(self) -> bool:
        """A cancelled task abandons its job only when the loop next runs it. This knows at once."""
        sleeper, deadline = self.sleeper, self.deadline
        return not ((sleeper is not None and sleeper.cancelled()) or (deadline is not None and monotonic() >= deadline))

    def execute(self) -> None:
        try:
            if self.is_wanted():
                self.value = self.function(self, *self.args)
            else:
                self.error = deadline_error()
        except BaseException as error:
            self.error = error
        self.args = ()  # here and not under LOCK, since freeing a large input takes time

    def finish(self) -> None:
        """The job needs nothing any more. The caller then calls `notify`."""
        assert self.state is RUNNING or self.state is WAITING
        owner, accepted = self.owner, self.pool.accepted
        owner.jobs.discard(self)
        accepted.jobs.discard(self)
        if owner.closing or accepted.closing:
            owner.free_if_drained()
            accepted.free_if_drained()
        # Last, so that a call which Ctrl-C has interrupted can be repeated.
        self.state = DONE
        self.done = True
        self._on_stop = None
        if self._abandoned:
            self._discard_answer()

    @completed_under_lock
    def abandon(self) -> None:
        self._abandoned = True
        if self.state is DONE:
            self._discard_answer()
        else:
            self.abort(None)

    def abort(self, reason: BaseException | None) -> None:
        """Drop the job if it waits, with `reason` as its answer, and stop it if it runs."""
        if self.state is WAITING:
            if self._line is not None:
                self._line.pop(self, None)
            if self.pool.limited is not None:
                self.pool.limited.discard(self)
            self.args, self.error = (), reason
            if reason is not None:
                # Before `finish`, after which a repeated `abort` would no longer find the job.
                self.done = True
                self.notify()
            self.finish()
        elif self.state is RUNNING:
            self.stopped = True
            if self._on_stop is not None:
                self._on_stop()
                self._on_stop = None

    def resume(self) -> None:
        """Take back a stop that ended one run of a job that has others to make."""
        assert self.state is RUNNING
        self.stopped = False

    def on_stop(self, callback: Callable[[], object] | None) -> bool:
        """Set what stops the running job, and return False if it has been stopped already.

        The callback is called under LOCK, on any thread. It is called again only if Ctrl-C interrupts it.
        """
        with LOCK:
            self._on_stop = callback
            return not self.stopped

    def expect_blocking(self) -> None:
        """The running job may wait for another, so a pool with spare threads lends one meanwhile."""
        with LOCK:
            self.pool.lend_thread(self)

    def _discard_answer(self) -> None:
        if self.value is not None and self.discard is not None:
            self.discard(self.value)
        self.value = self.error = None


# For jobs that need no resource but their thread.
NO_OWNER: Final = JobSet("executor")


def unfinished_jobs() -> list[Job]:
    with LOCK:
        return list({job for job_set in _job_sets for job in job_set.jobs})


@fork.reset_in_child
def _disown_all() -> None:
    if fork.is_unsafe_child():
        for job_set in _job_sets:
            job_set.disown()


# A job may be half way through loading the library.
fork.forbid_fork_while(unfinished_jobs)
