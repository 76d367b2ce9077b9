"""Help for tests of programs that use aiotf."""

import contextlib
import gc
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterator

from aiotf._calls.held import HeldCalls
from aiotf._core.job import unfinished_jobs
from aiotf._core.lock import LOCK
from aiotf._core.reaper import defer
from aiotf._model.model import Model
from aiotf._session.serial_copy import SERIAL_COPY, CopyingJob
from aiotf._util.checks import require_count
from aiotf.errors import InvalidArgumentError
from aiotf.native import live

__all__ = ["Hold", "assert_no_leaks", "hold"]


@contextlib.contextmanager
def assert_no_leaks(*, timeout: float = 2.0) -> Iterator[None]:
    """Fail if a native object, a sequence or a job that began in the block outlives it, and say which.

    Cancelled work is freed a moment after its caller resumes, so this waits up to `timeout` seconds,
    blocking the thread. Graphs and their functions do not count: they have no `aclose`, and go with
    their last reference.
    """
    objects_before, jobs_before = live.copy(), set(unfinished_jobs())

    def leaks() -> Counter[str]:
        found = Counter(
            f"{entry.kind} ({entry.label})" if entry.label and entry.label != entry.kind else entry.kind
            for pointer, entry in live.copy().items()
            if objects_before.get(pointer) is not entry and entry.kind not in ("graph", "function", SERIAL_COPY)
        )
        return found + Counter(f"job ({job.owner.label})" for job in unfinished_jobs() if job not in jobs_before)

    yield
    deadline = time.monotonic() + timeout
    collect_at = time.monotonic() + min(0.05, timeout / 2)
    while found := leaks():
        now = time.monotonic()
        if any(isinstance(job, CopyingJob) for job in unfinished_jobs()):
            deadline = now + timeout + 0.1
        if now >= collect_at:
            gc.collect()
            collect_at = now + 0.25
        if now >= deadline:
            listed = ", ".join(f"{count} {name}" for name, count in sorted(found.items()))
            raise AssertionError(f"These outlived the block: {listed}. Close them with `async with` or `aclose()`.")
        time.sleep(0.001)


class Hold:
    """What `async with hold(model)` gives. Each wait raises `DeadlineExceededError` after `timeout` seconds."""

    def __init__(self) -> None:
        self._calls = HeldCalls()

    async def wait_for(self, count: int, *, timeout: float | None = None) -> None:
        """Wait until `count` calls have come since the block began. Those that were refused do not count."""
        require_count("count", count, 0)
        await self._calls.wait_until(lambda: len(self._calls.arrived) >= count, timeout)

    async def wait_until_empty(self, *, timeout: float | None = None) -> None:
        """Wait until every call that has come has been cancelled or has timed out."""
        await self._calls.wait_until(lambda: not self._calls, timeout)


@contextlib.asynccontextmanager
async def hold(model: Model) -> AsyncIterator[Hold]:
    """Keep the calls that come during the block from running. When it is left they run, in the order of arrival.

    It holds the calls of `predict`, of `map` and of sequences, from any loop or thread and across reloads. They wait
    as they would for a worker: they fill the executor's queue, time out, can be cancelled, and `aclose` waits for them.
    """
    if not isinstance(model, Model):
        raise InvalidArgumentError(f"hold takes an aiotf.Model, not a {type(model).__qualname__}.")
    versions, held = model._lifetime, Hold()

    def release() -> None:
        with LOCK:  # in one step, so that a batcher finds them all
            versions.holds = [calls for calls in versions.holds if calls is not held._calls]
            for call in list(held._calls):
                call.dispatch()

    try:
        with LOCK:
            versions.holds = [*versions.holds, held._calls]
        yield held
    except GeneratorExit:  # the garbage collector is closing the coroutine
        defer(release)
        raise
    except BaseException:
        release()
        raise
    release()
