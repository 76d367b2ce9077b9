"""Lets a save or a restore fall between the runs of a session that write variables or tables."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from aiotf._core.job import Job
from aiotf._core.lock import LOCK
from aiotf._platform import monotonic
from aiotf.errors import ClosedError

_POLL_SECONDS = 0.02  # how soon a job that waits here sees that it was stopped
_LEAST_PATIENCE_SECONDS = 0.5


class WriteGate:
    """Any number of writing runs may be inside at once, or else one save or restore. Other runs never come here.

    1. A save waits until no writing run is inside.
    2. Meanwhile new writing runs wait for it, or a busy session would never be saved.
    3. But a run inside may be blocked on a queue that only such a new run fills. So while one inside may block, a new
       run waits only as long as the save had waited when it came. That time doubles, so even slow steps let it in.
    """

    def __init__(self) -> None:
        self.inside: dict[Job, bool] = {}  # whether each may block
        self._writes = self._saved_writes = 0
        self._saves: dict[Job, float] = {}  # those that wait or are inside, with the time when each came
        self._changed = threading.Condition(LOCK)

    @property
    def has_unsaved_writes(self) -> bool:
        return self._writes > self._saved_writes

    def mark_saved(self, writes: int | None = None) -> None:
        """`writes` is what `alone` gave. By default, the state as it is now counts as saved."""
        with LOCK:
            self._saved_writes = max(self._saved_writes, self._writes if writes is None else writes)

    @contextlib.contextmanager
    def writing(self, job: Job, may_block: bool) -> Iterator[None]:
        with LOCK:
            if self._saves:
                self._wait_for_saves(job)
            self.inside[job] = may_block
            self._writes += 1
        try:
            yield
        finally:
            self._leave(job)

    @contextlib.contextmanager
    def alone(self, job: Job) -> Iterator[int]:
        """Gives the number of writing runs so far."""
        try:
            with LOCK:
                self._saves[job] = monotonic()
                self._wait_until(job, lambda: not self.inside)
                self.inside[job] = False
            yield self._writes
        finally:
            self._leave(job)

    def _wait_for_saves(self, job: Job) -> None:
        earlier, now = set(self._saves), monotonic()
        patient_until = now + max(_LEAST_PATIENCE_SECONDS, now - min(self._saves.values()))

        def may_enter() -> bool:
            if any(self.inside.values()) and monotonic() >= patient_until:
                return True
            return earlier.isdisjoint(self._saves) and self._saves.keys().isdisjoint(self.inside)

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
            self._saves.pop(job, None)
            self._changed.notify_all()
