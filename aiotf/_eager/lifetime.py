"""How an eager context closes: after its queues, and without waiting for ever on a blocked op."""

import threading
import time
from collections.abc import Callable

from aiotf._core.job import RUNNING, Job
from aiotf._core.lifetime import Lifetime
from aiotf._core.lock import LOCK
from aiotf._core.threads import Bell, chore
from aiotf._eager.cancel import Canceller
from aiotf._platform import monotonic
from aiotf.executor import Pool

_STUCK_AFTER_SECONDS = 0.5
_POLL_SECONDS = 0.002
# Of one CPU. A function's loop gets more than this even on a crowded machine.
_IDLE_LOAD = 0.02


class QueueLifetime(Lifetime):
    """A child of its context's lifetime, since an executor must be deleted before its context."""

    def __init__(
        self,
        label: str,
        free: Callable[[], object],
        interrupt: Callable[[], object],
        running: Callable[[], list[Canceller | None]],
    ) -> None:
        super().__init__(label, free, interrupt)
        self.running = running


class ContextLifetime(Lifetime):
    def __init__(self, free: Callable[[], object], pool: Pool) -> None:
        super().__init__("eager context", free)
        self.cancellers: dict[Job, Canceller] = {}  # of the ops that run outside any queue
        self.closed = Bell()  # for the sweep of dropped tensors, whose sleep must not hold up a close
        self._pool = pool
        self._guard: Job | None = None

    def close(self) -> None:
        with LOCK:
            if not self.closing and self._own_jobs():
                self._guard = chore(self._stop_stuck_ops, owner=self)
            super().close()
            self.closed.ring()

    def _own_jobs(self) -> set[Job]:
        return self.jobs.union(*(queue.jobs for queue in self.children)) - {self._guard}

    def _expects_a_worker(self) -> bool:
        """Under LOCK: an accepted op, which may release a blocked one, is only waiting for others' work to end."""
        pool, own = self._pool, self._own_jobs()
        return any(map(pool.waits_for_worker, own)) and (own.isdisjoint(pool.running) or pool.running != pool.blocked)

    def _stop_stuck_ops(self) -> None:
        """A closing context takes no new op. So if all that runs waits for another op, it would wait for ever."""
        suspects: set[Canceller | None] = set()
        since = cpu_since = 0.0
        while True:
            with LOCK:
                if self.aborted or not self._own_jobs():
                    return
                jobs = [job for job in self.jobs if job.state is RUNNING and job is not self._guard]
                running = {self.cancellers.get(job) for job in jobs}
                running.update(*(queue.running() for queue in self.children if isinstance(queue, QueueLifetime)))
                if self._expects_a_worker():
                    running.add(None)
            now, cpu = monotonic(), _background_cpu_seconds()
            waiting = [canceller for canceller in running if canceller is not None and canceller.waits_for_peer]
            if running != suspects or len(waiting) < len(running):
                suspects, since, cpu_since = running, now, cpu
            elif now - since >= _STUCK_AFTER_SECONDS:
                idle = cpu - cpu_since < _IDLE_LOAD * (now - since)
                if idle or not any(canceller.computes for canceller in waiting):
                    for canceller in waiting:
                        canceller.found_stuck = True
                        canceller.cancel()
                since, cpu_since = now, cpu
            time.sleep(_POLL_SECONDS)


def _background_cpu_seconds() -> float:
    """The process's CPU time, less this thread's and that of the main one, which never runs an op."""
    seconds = time.process_time() - time.thread_time()
    main = threading.main_thread().ident
    if main is not None and hasattr(time, "pthread_getcpuclockid"):
        seconds -= time.clock_gettime(time.pthread_getcpuclockid(main))
    return seconds
