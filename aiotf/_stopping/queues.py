"""Lends the queues of `queue_nodes.py` to one session's runs, and sends their stops."""

import contextlib
import threading
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from aiotf._core.job import Job, JobSet
from aiotf._core.threads import chore
from aiotf._platform import monotonic
from aiotf._stopping.flag import OnStop, stopped
from aiotf._stopping.waiting_runs import WaitingRuns
from aiotf._values.dtypes import Array
from aiotf.errors import DeadlineExceededError, UnavailableError

# How long a stop may take to arrive.
_STOP_SECONDS = 1.0


class StopQueues:
    """`control` runs `StopNodes.control` on a slot, stops and clear, by a deadline. `owner` is not freed meanwhile."""

    def __init__(
        self, control: Callable[[Sequence[Array], float | None], object], slots: int, owner: JobSet, remote: bool
    ) -> None:
        self._control = control
        self._owner = owner
        self._remote = remote
        # Only a running job holds a slot, so one is always free, unless jobs have left remote calls behind.
        self._free_slots = [np.array(slot, np.int32) for slot in range(slots)]
        # The slots whose queue may hold a token, or has yet to be stored where runs look it up.
        self._stale_slots = set(range(slots))
        self._waiting_runs = WaitingRuns()
        # For each run that is being stopped: the event of its end, and the time until which new runs wait for it.
        self._stopping: dict[threading.Event, float] = {}

    def run(self, job: Job, run_in_slot: Callable[[Array, OnStop], list[Array]]) -> list[Array]:
        """Make a run that is fed its slot. Stopping the job stops it."""
        # A cancelled caller resumes before its run has stopped. If it now enqueues, that run must not take the item.
        for ending, limit in self._stopping.copy().items():
            ending.wait(limit - monotonic())
        try:
            slot = self._free_slots.pop()
        except IndexError:
            raise UnavailableError("The worker has not yet ended the runs that were given up before.") from None
        ended, sending = threading.Event(), threading.Lock()
        succeeded = False

        def request_stop(set_flag: Callable[[], object] | None) -> None:
            if set_flag is not None:
                set_flag()
            self._stopping[ended] = monotonic() + _STOP_SECONDS
            chore(self._send_stop, slot, ended, sending, owner=self._owner)

        def on_stop(set_flag: Callable[[], object] | None) -> bool:
            return job.on_stop(partial(request_stop, set_flag))

        try:
            if int(slot) in self._stale_slots:
                self._run_control(slot, stops=0, clear=1, deadline=job.deadline)
                self._stale_slots.discard(int(slot))
            if not on_stop(None):
                raise stopped()
            run = partial(run_in_slot, slot, on_stop)
            results = run() if self._remote else self._waiting_runs.call(run)
            succeeded = True
            return results
        finally:
            job.on_stop(None)
            ended.set()
            stop_requested = self._stopping.pop(ended, None) is not None
            with sending:  # a stop that is on its way must not hit the slot's next run
                if stop_requested or not succeeded:
                    self._stale_slots.add(int(slot))
            self._free_slots.append(slot)

    def _send_stop(self, slot: Array, ended: threading.Event, sending: threading.Lock) -> None:
        with sending:
            # A stop that expires is sent again for as long as its run is out, since a frozen worker may thaw.
            while not ended.is_set():
                with contextlib.suppress(DeadlineExceededError):
                    self._run_control(slot, stops=1, clear=0, deadline=monotonic() + _STOP_SECONDS)
                    return

    def _run_control(self, slot: Array, stops: int, clear: int, deadline: float | None) -> None:
        self._control([slot, np.array(stops, np.int32), np.array(clear, np.int32)], deadline)
