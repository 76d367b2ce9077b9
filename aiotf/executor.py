"""The worker threads that runs take place on: a bounded pool, in which sessions, models and contexts take turns."""

import contextvars
from collections import OrderedDict
from collections.abc import Callable
from threading import get_ident
from time import perf_counter
from typing import Any, TypeVar

from aiotf._core.job import NO_OWNER, Job, JobSet, Line
from aiotf._core.lifetime import Closeable, Lifetime
from aiotf._core.lock import LOCK
from aiotf._core.threads import Threads, start_background_threads
from aiotf._core.wakeup import wait
from aiotf._platform.cpus import usable_cpus
from aiotf._util.checks import require_count
from aiotf.errors import InvalidArgumentError, OverloadedError

__all__ = ["Executor"]

_T = TypeVar("_T")

# Beyond one per CPU, so that a few long runs leave room for short ones.
_EXTRA_WORKERS = 4
# Lent while runs wait on a queue or an iterator, so that the run which unblocks them gets a thread.
_SPARE_WORKERS = 32
# Jobs that end this close together are mostly Python, so more of them at once than CPUs only fight for the GIL.
_QUICK_SECONDS = 0.0004
# A job that has run this long is not one of those.
_SLOW_SECONDS = 0.002


class Pool(Threads):
    """Runs up to `workers` jobs at once, and up to `spare` more while jobs are blocked.

    Each session, model or context has a line of its own. The lines take turns, so one's backlog delays no other.

    While every CPU has a quick job, no more begin. One idle thread is then the lookout: it comes back soon, in case
    those jobs have turned out to be slow. So no other thread needs to be woken meanwhile.
    """

    def __init__(self, accepted: JobSet, workers: int, spare: int, max_queue: int | None) -> None:
        super().__init__("aiotf-worker", accepted)
        self.workers = workers
        self.spare = spare
        self.max_queue = max_queue
        self.limited = None if max_queue is None else set()
        self.blocked: set[Job] = set()
        self._lines: OrderedDict[JobSet, Line] = OrderedDict()
        self._served_last = NO_OWNER
        self._ending = False
        self._cpus = min(usable_cpus(), workers)

    def _forget_threads(self) -> None:
        super()._forget_threads()
        self._lookout: int | None = None

    def free_workers(self) -> int:
        return self.workers + min(len(self.blocked), self.spare) - len(self.running)

    def has_waiting_jobs(self) -> bool:
        return any(self._lines.values())

    def waits_for_worker(self, job: Job) -> bool:
        return job in self._lines.get(job.owner.parent or job.owner, ())

    def require_room(self) -> None:
        assert self.limited is not None and self.max_queue is not None
        if len(self.limited) >= self.max_queue + self.free_workers():
            raise OverloadedError(
                f"The executor's queue is full (max_queue={self.max_queue}). Try again later, or raise the limit."
            )

    def submit(self, job: Job) -> None:
        owner = job.owner.parent or job.owner  # a model's versions share a line, and so do a context's streams
        line = self._lines.get(owner)
        if line is None:
            line = self._lines[owner] = OrderedDict()
        job.wait_in(line)
        if len(self.running) < self._cpus or (self._lookout is None and self.free_workers() > 0):
            self.wake()

    def lend_thread(self, job: Job) -> None:
        self.blocked.add(job)
        if self.has_waiting_jobs() and self.free_workers() > 0:
            self.wake()

    def begin_next(self) -> Job | None:
        lines = self._lines
        if self.blocked:
            self.blocked &= self.running
        if self._lookout is not None and self._lookout == get_ident():
            self._lookout = None
        if len(self.running) >= self._cpus and not self._may_outnumber_cpus():
            return None
        # Sent to the back only now, so that it also stands behind whoever came while its job ran.
        if len(lines) > 1 and self._served_last in lines:
            lines.move_to_end(self._served_last)
        while lines:
            owner = next(iter(lines))
            line = lines[owner]
            if line:
                job = next(iter(line))
                job.begin()
                job.began = perf_counter()
                self.running.add(job)
                self._served_last = owner
                has_room = len(self.running) < self._cpus or (self._lookout is None and self.free_workers() > 0)
                if has_room and (line or (len(lines) > 1 and self.has_waiting_jobs())):
                    self.wake()
                return job
            del lines[owner]
        self._served_last = NO_OWNER  # or it would keep a closed model, and so this executor, alive
        return None

    def _may_outnumber_cpus(self) -> bool:
        if self.free_workers() <= 0:
            return False
        now = perf_counter()
        if now - self.last_end > _QUICK_SECONDS:
            return True
        if sum([now - job.began < _SLOW_SECONDS for job in self.running]) < self._cpus:
            return True
        if self._lookout is None and self.has_waiting_jobs():
            self._lookout = get_ident()
        return False

    def idle_seconds(self) -> float:
        return _SLOW_SECONDS if self._lookout is not None and self._lookout == get_ident() else -1

    def may_exit(self, timed_out: bool) -> bool:
        return self._ending

    def add_thread(self) -> None:
        start_background_threads()
        super().add_thread()

    def end_threads(self) -> None:
        """For a pool that has no job and takes no more."""
        with LOCK:
            self._ending = True
            threads = list(self.threads)
            for bell in self.idle:
                bell.ring()
        for thread in threads:
            thread.join()


class Executor(Closeable):
    """A pool of worker threads, started as they are needed.

    `workers` is the most jobs that run at once. The default follows the CPUs that the process may use, and
    stretches while runs are blocked. With `max_queue`, a call that finds so many waiting raises
    `OverloadedError`; without it, calls wait their turn.
    """

    def __init__(self, workers: int | None = None, max_queue: int | None = None) -> None:
        spare = _SPARE_WORKERS if workers is None else 0
        workers = usable_cpus() + _EXTRA_WORKERS if workers is None else require_count("workers", workers, 1)
        max_queue = None if max_queue is None else require_count("max_queue", max_queue, 0)
        lifetime = Lifetime("executor", free=lambda: pool.end_threads())
        self._pool = pool = Pool(lifetime, workers, spare, max_queue)
        self._lifetime = lifetime

    async def run(self, function: Callable[..., _T], /, *args: Any, timeout: float | None = None) -> _T:
        """Call `function(*args)` on a worker, in a copy of the caller's context, and return its result.

        timeout: seconds from the call, after which it is cancelled and raises `DeadlineExceededError`.

        Raises what the function raises, `OverloadedError` if the queue is full, and `ClosedError` after `aclose`.
        A cancelled caller resumes at once. The function is then never called, or runs to its end unheard.

            pixels = await executor.run(decode_image, upload, timeout=1)
        """
        job = Job(self._pool, NO_OWNER, _call_in_context, contextvars.copy_context(), function, args)
        job.is_users_function = True
        result: _T = await wait(job, timeout)
        return result

    def __repr__(self) -> str:
        return f"<aiotf.Executor workers={self._pool.workers} max_queue={self._pool.max_queue}>"


def _call_in_context(job: Job, context: contextvars.Context, function: Callable[..., _T], args: Any) -> _T:
    return context.run(function, *args)


_default: Executor | None = None


def executor_or_default(executor: Executor | None) -> Executor:
    global _default
    if executor is None:
        with LOCK:
            if _default is None:
                _default = Executor()
            return _default
    if not isinstance(executor, Executor):
        raise InvalidArgumentError(f"executor must be an aiotf.Executor, not a {type(executor).__qualname__}.")
    return executor
