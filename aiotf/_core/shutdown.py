"""Ends all work when the interpreter exits."""

import atexit
import time

from aiotf._core.job import unfinished_jobs
from aiotf._core.lifetime import Lifetime
from aiotf._core.lock import LOCK
from aiotf._platform import glibc, monotonic

_EXIT_GRACE_SECONDS = 0.5


@atexit.register
def _stop_work_at_exit() -> None:
    """TensorFlow's static destructors crash a thread that still computes, so none may when they run."""
    deadline = monotonic() + _EXIT_GRACE_SECONDS
    try:
        with LOCK:
            for job_set in {found for job in unfinished_jobs() for found in (job.owner, job.pool.accepted)}:
                if isinstance(job_set, Lifetime):
                    job_set.abort()
        while unfinished_jobs() and monotonic() < deadline:
            time.sleep(0.002)
    finally:
        if unfinished_jobs() and not _skip_static_destructors():
            while unfinished_jobs():
                time.sleep(0.01)


def _skip_static_destructors() -> bool:
    """Let Python finish its own shutdown, then end the process with the status that it chose."""
    libc = glibc()
    if libc is None:
        return False
    # glibc calls the last handler first, with the exit status as its first argument.
    # A run may still register destructors, so `on_exit(_exit)` is left to this thread's own, which `exit` runs first.
    return bool(libc["__cxa_thread_atexit_impl"](libc.on_exit, libc._exit, libc._exit) == 0)
