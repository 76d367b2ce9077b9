"""Calls to a worker of a cluster, made so that a worker that is gone holds up no caller, executor or close.

Nothing interrupts such a call, short of a deadline set beforehand. So a background thread makes it, while the
job's own thread waits and can walk away. The native session is freed when its last call has returned.
"""

import ctypes
import math
import threading
from collections.abc import Callable
from time import sleep
from typing import TypeVar, cast

from aiotf._core.job import Job, JobSet
from aiotf._core.lifetime import Lifetime
from aiotf._core.lock import LOCK
from aiotf._core.threads import background, chore
from aiotf._platform import monotonic
from aiotf._session.liveness import PROBE_SECONDS, Liveness
from aiotf._values import protos
from aiotf.errors import AbortedError, CancelledError
from aiotf.native import BorrowedBuffer, Buffer

_T = TypeVar("_T")

_TICK_SECONDS = 0.05
# A stopped job waits this long for its call, which is ample for a worker that is well.
_STOP_SECONDS = 1.0
_CLOSE_SECONDS = PROBE_SECONDS + 0.5
_LONGEST_PAUSE_SECONDS = 30.0
# The caller's deadline must come first, so that the error is the same as in a local session.
_DEADLINE_MARGIN_SECONDS = 0.25
_LONGEST_TIMEOUT_MS = 2**40  # gRPC's clock overflows not far beyond


class _RemoteCall(Job):
    """A call that a background thread makes, while the thread that asked for it waits for `returned`."""

    def __init__(self, owner: JobSet, function: Callable[[], object]) -> None:
        super().__init__(background, owner, lambda job: function())
        self.returned = threading.Event()

    def notify(self) -> None:
        self.returned.set()


class Link:
    """One session's calls to its worker. `hang_up` ends the session there; `free` follows the last call."""

    def __init__(self, target: str, label: str, hang_up: Callable[[], object], free: Callable[[], object]) -> None:
        self._target = target
        self._liveness = Liveness(target)
        self._hang_up = hang_up
        self._free = free
        self.calls = Lifetime(label, self._finish, self._end_calls)

    def call(self, job: Job, function: Callable[[], _T]) -> _T:
        """`function()`, unless the worker turns out to be gone or `job` is stopped."""
        liveness, began = self._liveness, monotonic()
        # A call to a worker that is gone may never return, so none is sent without a recent sign of life.
        while not liveness.is_trusted():
            if job.stopped:
                raise CancelledError("The run was stopped.")
            liveness.check(began)
            liveness.wait_for_news(_TICK_SECONDS)

        call = _RemoteCall(self.calls, function)
        call.start()
        leave_at = math.inf
        try:
            while not call.returned.wait(_TICK_SECONDS):
                liveness.check(began)
                if job.stopped:
                    leave_at = min(leave_at, monotonic() + _STOP_SECONDS)
                    if monotonic() >= leave_at:
                        raise CancelledError("The run was stopped.")
        except BaseException:
            call.abandon()
            raise
        if call.error is None:
            liveness.heard()
            return cast(_T, call.value)
        try:
            raise call.error
        except AbortedError as error:
            raise AbortedError(
                f"{error} If a worker behind {self._target} was restarted, open a new session or reload the model."
            ) from None
        finally:
            call.error = None  # its traceback holds the call

    def interrupt(self) -> None:
        chore(self._end_calls, owner=self.calls)

    def close(self) -> None:
        self.calls.abort()
        self.calls.freed.wait(_CLOSE_SECONDS)

    def _end_calls(self) -> None:
        """Ending the session ends its runs. A frozen worker must be told when it thaws."""
        pause = _TICK_SECONDS
        while not self._liveness.probe():
            retry_at = monotonic() + pause
            while monotonic() < retry_at:
                with LOCK:
                    if not any(isinstance(job, _RemoteCall) for job in self.calls.jobs):
                        return
                sleep(min(pause, _STOP_SECONDS))
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
        self._hang_up()

    def _finish(self) -> None:
        try:
            if self._liveness.probe():
                self._hang_up()
        finally:
            self._free()


def with_deadline(options: BorrowedBuffer | None, deadline: float | None, default_ms: int) -> BorrowedBuffer | None:
    """Run options under which the call returns, and the worker gives up, soon after `deadline`."""
    if deadline is None:
        return options
    message = protos.RunOptions.FromString(b"" if options is None else options._data)
    left_ms = 1000 * (max(deadline - monotonic(), 0) + _DEADLINE_MARGIN_SECONDS)
    given_ms = message.timeout_in_ms or default_ms
    message.timeout_in_ms = int(min(left_ms, given_ms if given_ms > 0 else _LONGEST_TIMEOUT_MS))
    return BorrowedBuffer(message.SerializeToString())


def move_buffer(source: int, destination: int) -> None:
    """Give the contents of one TF_Buffer to another, which is empty."""
    ctypes.memmove(destination, source, ctypes.sizeof(Buffer))
    ctypes.memset(source, 0, ctypes.sizeof(Buffer))
