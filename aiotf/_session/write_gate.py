"""Lets a save fall between the runs of a session that write variables or tables, and a restore between all runs."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from aiotf._core.job import Job
from aiotf._core.lock import LOCK
from aiotf._platform import monotonic
from aiotf._program.traits import Traits
from aiotf.errors import ClosedError

_POLL_SECONDS = 0.02  # how soon a job that waits here sees that it was stopped
_LEAST_PATIENCE_SECONDS = 0.5


class WriteGate:
    """Any number of runs may be inside at once, or else one save or restore. Below, "save" stands for both.

    1. A save waits until no run is inside.
    2. Meanwhile new runs wait for it, or a busy session would never be saved.
    3. But a run inside may be blocked on a queue that only such a new run fills, or loop until one sets a variable. So
       while one inside may do either, a new run waits only for `_patience` seconds. That time doubles whenever it runs
       out, so that even slow steps let the save in.
    4. A run that only reads comes here only while there is a restore, so it costs nothing otherwise. The first restore
       therefore also waits for the jobs that were running when it came, as if they were inside.
    5. A run that only reads and may block never comes here, since it may wait for hours.
    """

    def __init__(self) -> None:
        self.inside: dict[Job, bool] = {}  # whether each may be waiting for another run
        self.restores: set[Job] = set()  # those that wait or are inside
        self._saves: set[Job] = set()  # likewise, with the restores among them
        self._running_before_restore: set[Job] = set()
        self._writes = self._saved_writes = 0
        self._patience = _LEAST_PATIENCE_SECONDS
        self._changed = threading.Condition(LOCK)

    @property
    def has_unsaved_writes(self) -> bool:
        return self._writes > self._saved_writes

    def mark_saved(self, writes: int | None = None) -> None:
        """`writes` is what `alone` gave. By default, the state as it is now counts as saved."""
        with LOCK:
            self._saved_writes = max(self._saved_writes, self._writes if writes is None else writes)

    def must_enter(self, job: Job, traits: Traits, writes: bool) -> bool:
        """For a run that writes, or any run while there is a restore."""
        with LOCK:
            return job not in self.inside and (writes or not (traits.blocks or job in self._running_before_restore))

    @contextlib.contextmanager
    def running(self, job: Job, traits: Traits, writes: bool) -> Iterator[None]:
        with LOCK:
            if self._saves:
                self._wait_for_saves(job)
            self.inside[job] = traits.blocks or traits.loops
            self._writes += writes
        try:
            yield
        finally:
            self._leave(job)

    @contextlib.contextmanager
    def alone(self, job: Job, busy_jobs: Callable[[], set[Job]] | None = None) -> Iterator[int]:
        """Gives the number of writing runs so far.

        A restore passes `busy_jobs`, which gives the session's jobs that are running and not blocked.
        """

        def is_clear() -> bool:
            if busy_jobs is None:
                return not self.inside
            self._running_before_restore &= busy_jobs()
            return not self.inside and not self._running_before_restore

        try:
            with LOCK:
                if not self._saves:
                    self._patience = _LEAST_PATIENCE_SECONDS
                self._saves.add(job)
                if busy_jobs is not None:
                    if not self.restores:
                        self._running_before_restore = busy_jobs()
                    self.restores.add(job)
                self._wait_until(job, is_clear)
                self.inside[job] = False
            yield self._writes
        finally:
            self._leave(job)

    def _wait_for_saves(self, job: Job) -> None:
        earlier, patience = set(self._saves), self._patience
        patient_until = monotonic() + patience

        def may_enter() -> bool:
            if not self._saves.isdisjoint(self.inside):
                return False
            if earlier.isdisjoint(self._saves):
                return True
            if monotonic() >= patient_until and (any(self.inside.values()) or self._running_before_restore):
                self._patience = max(self._patience, 2 * patience)
                return True
            return False

        job.expect_blocking()
        self._wait_until(job, may_enter)

    def _wait_until(self, job: Job, condition: Callable[[], bool]) -> None:
        while not job.stopped and not condition():
            self._changed.wait(_POLL_SECONDS)
        if job.stopped:
            raise ClosedError("The session was closed while a save or a step waited for another.")

    def _leave(self, job: Job) -> None:
        with LOCK:
            self.inside.pop(job, None)
            if self._saves:
                self._saves.discard(job)
                self.restores.discard(job)
                if not self.restores:
                    self._running_before_restore.clear()
                self._changed.notify_all()
