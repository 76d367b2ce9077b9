"""Ends all work when the interpreter exits."""

import atexit
import time

from aiotf._core.job import unfinished_jobs
from aiotf._core.lifetime import Lifetime
from aiotf._core.lock import LOCK
from aiotf._platform import monotonic, spare_running_threads_at_exit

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
        if unfinished_jobs() and not spare_running_threads_at_exit():
            while not all(job.is_users_function for job in unfinished_jobs()):
                time.sleep(0.01)
